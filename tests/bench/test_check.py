import numpy as np
import pytest
import scipy.sparse

from sparsetir.bench._spmm import reference


def operands(row_length, scale=1.0):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 1.5, (3, row_length)) * [[scale], [1], [0]]
    dense = rng.uniform(-1, 1, (row_length, 16)).astype(np.float32)
    return scipy.sparse.csr_array(weights.astype(np.float32)), dense


@pytest.mark.parametrize("row_length", [1, 7, 200_000])
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_accepts_rounding_and_refuses_a_lost_row(row_length, scale):
    matrix, dense = operands(row_length, scale)
    expected, result = reference(matrix, dense), matrix @ dense
    assert expected.mismatch(result) is None
    result[0] = 0
    assert "values are wrong; [0, " in expected.mismatch(result)


def test_accepts_cancellation():
    matrix = scipy.sparse.csr_array(np.float32([[1e8, 1, -1e8]]))
    expected = reference(matrix, np.ones((3, 1), np.float32))
    assert expected.mismatch(np.zeros((1, 1), np.float32)) is None


def test_refuses_one_lost_entry_of_a_long_row():
    matrix, dense = operands(4000)
    expected = reference(matrix, dense)
    matrix.data[-1] = 0
    assert "values are wrong; [1, " in expected.mismatch(matrix @ dense)


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e-30])
def test_empty_row_must_be_zero(garbage):
    matrix, dense = operands(7)
    result = matrix @ dense
    result[2, 5] = garbage
    assert reference(matrix, dense).mismatch(result).startswith("1 of 48 values are wrong; [2, 5]")


def test_refuses_another_shape_or_type():
    matrix, dense = operands(7)
    expected, result = reference(matrix, dense), matrix @ dense
    assert "shape" in expected.mismatch(result[:1])
    assert "float64" in expected.mismatch(result.astype(np.float64))
