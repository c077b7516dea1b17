import pytest

from tests.kernels import CASES


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_dense_numpy(name, executor, rng):
    case = CASES[name]
    kernel = executor(case.func)
    # One kernel serves several structures.
    for _ in range(2):
        case.check(kernel, rng)
