"""float16 and bfloat16 sums are kept in float32, and rounded once."""

import ml_dtypes
import numpy as np
import pytest

from sparsetir.script import from_source
from tests.kernels import CASES, garbage
from tests.kernels.structures import csr_arguments, pattern

pytestmark = [
    pytest.mark.parametrize("dtype", ["float16", "bfloat16"]),
    pytest.mark.parametrize("executor", ["cpu", "cuda-sim", "cuda"], indirect=True),
]


def narrowed(name, dtype):
    return from_source(CASES[name].func.script().replace("float32", dtype))


@pytest.mark.parametrize("name", ["spmm_csr", "spmm_transposed"])
def test_spmm(name, executor, dtype, rng):
    kernel = executor(narrowed(name, dtype))
    for feat in (1, 7, 64):
        mask = pattern(rng, 40, 40)
        a, x = (rng.standard_normal(shape).astype(dtype) for shape in [(40, 40), (40, feat)])
        y = garbage((40, feat), dtype)
        kernel(w=a[mask], x=x, y=y, **csr_arguments(mask))
        dense = a.astype("float64") * mask
        expected = (dense if name == "spmm_csr" else dense.T) @ x.astype("float64")
        eps = float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(y.astype("float64"), expected, rtol=eps, atol=1e-4)


def test_a_long_row_keeps_counting(executor, dtype):
    """Adding 1 changes nothing from 2048 on in float16, and from 256 on in bfloat16."""
    w, x, y = np.ones(4096, dtype), np.ones((4096, 3), dtype), garbage((1, 3), dtype)
    kernel = executor(narrowed("spmm_csr", dtype))
    kernel(w=w, x=x, y=y, **csr_arguments(np.ones((1, 4096), bool)))
    assert y.astype("float64").tolist() == [[4096] * 3]
