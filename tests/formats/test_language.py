"""The parts of the language that formats rely on."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import tir as T
from tests.formats.subjects import csr, kernel_of
from tests.kernels import garbage


@T.prim_func
def moved(
    a: T.handle, b: T.handle, at: T.handle, y: T.handle, indptr: T.handle, indices: T.handle
) -> None:
    T.func_attr({"distinct": ["at"]})
    I = T.dense_fixed(3)
    J = T.sparse_variable(I, (4, 3), (indptr, indices))
    K = T.dense_fixed(5)
    A = T.match_sparse_buffer(a, (I, J), default_value=-1.0)
    B = T.match_sparse_buffer(b, (I, J))
    At = T.match_sparse_buffer(at, (K,), "int32")
    Y = T.match_sparse_buffer(y, (K,))
    Alias = B
    with T.sp_iter([K], "S", "move") as [k]:
        Y[k] = A[99, T.position(At[k])]
        Alias[0, T.position(At[k])] = T.cast(k, "float32")


def test_positions_through_a_distinct_array(executor):
    A, b, y = csr([5, 6, 7], [3, 1, 0], [0, 2, 2, 3], 4), np.full(3, 9, "float32"), garbage(5)
    kernel = executor(moved)
    arguments = {"a": A.data, "b": b, "y": y, "indptr": A.indptr, "indices": A.indices}
    kernel(at=np.array([-1, 2, 3, 0, -1], "int32"), **arguments)
    assert (y.tolist(), b.tolist()) == ([-1, 7, -1, 5, -1], [3, 9, 1])
    with pytest.raises(st.InputError, match="is declared distinct, but repeats 2"):
        kernel(at=np.array([2, 1, 2, -1, -1], "int32"), **arguments)
    assert b.tolist() == [3, 9, 1]


def test_an_alias_keeps_the_buffers_name():
    source = moved.script()
    assert "B[0, T.position(At[k])]" in source and "Alias" not in source
    assert_structural_equal(st.script.from_source(source), moved)


@pytest.mark.parametrize(
    "load", ["X[T.position(i), 0]", "A[i, T.position(i) + 1]", "T.position(i)"]
)
def test_a_misplaced_position(load):
    body = f'with T.sp_iter([I], "S") as [i]:\n    Y[i] = {load}'
    with pytest.raises(st.ProgramError, match="position must be a whole subscript"):
        kernel_of(body, A="IJ", X="CF", Y="I")


@pytest.mark.parametrize("names", ['["X"]', '["y"]', '"A"'])
def test_distinct_must_name_integer_inputs(names):
    body = f'T.func_attr({{"distinct": {names}}})\nY[0] = 0.0'
    with pytest.raises(st.ProgramError, match="distinct"):
        kernel_of(body, A="IJ", X="CF", Y="I")


EXTREMES = kernel_of(
    """
with T.sp_iter([I, J], "SR", "rows") as [i, j]:
    with T.init():
        High[i] = -9.0
    High[i] = T.max(High[i], A[i, j])
    Clipped[i, j] = T.min(T.max(A[i, j], 0.0), 2.0)
with T.sp_iter([I, J], "RS", "columns") as [i, j]:
    with T.init():
        Low[j] = 9.0
    Low[j] = T.min(A[i, j], Low[j])
""",
    A="IJ",
    High="I",
    Low="C",
    Clipped="IJ",
)


def test_max_and_min_pass_nan_on(executor):
    nan = np.nan
    A = csr([nan, 1, 3, nan, -1, 4], [0, 1, 0, 1, 1, 2], [0, 2, 4, 6], 3)
    high, low, clipped = garbage(3), garbage(3), garbage(6)
    arrays = {"a": A.data, "indptr": A.indptr, "indices": A.indices, "feat": 0}
    executor(EXTREMES)(High=high, Low=low, Clipped=clipped, **arrays)
    assert_array_equal(high, [nan, nan, 4])
    assert_array_equal(low, [nan, nan, 4])
    assert_array_equal(clipped, [nan, 1, 2, nan, 0, 2])
