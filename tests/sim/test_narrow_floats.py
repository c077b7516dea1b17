import ml_dtypes
import numpy as np
import pytest

from tests.sim.harness import read_only, run


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_value_and_every_tie_converts_as_in_numpy(dtype):
    def convert(values, to):
        result = np.empty(values.size, to)
        body = "int i = blockIdx.x * 256 + t; Y[i] = X[i];"
        run(body, grid=values.size // 256, block=256, X=read_only(values), Y=result)
        expected = values.astype(to).astype("float32")
        np.testing.assert_array_equal(result.astype("float32"), expected)
        numbers = ~np.isnan(expected)
        assert (np.signbit(result) == np.signbit(expected))[numbers].all()
        return result

    with np.errstate(all="ignore"):
        exact = convert(np.arange(2**16, dtype="uint16").view(dtype), "float32")
        ties = exact / 2 + np.roll(exact, -1) / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        convert(np.concatenate([exact, exact * np.float32(1.001), ties, *near]), dtype)
