"""Kinds of fault that other sparse compilers and libraries have shown."""

import numpy as np
import pytest

from sparsetir import InputError
from tests.kernels import attention, garbage, graphs, ragged, spmm
from tests.kernels.snippets import floats, function, ints
from tests.kernels.structures import csr_arguments, pattern, values


def multiply(kernel, indptr, indices, w, x):
    y = garbage((len(indptr) - 1, 1))
    kernel(w=floats(*w), x=floats(*x)[:, None], y=y, indptr=ints(*indptr), indices=ints(*indices))
    return y[:, 0].tolist()


def test_empty_row(executor):
    assert multiply(executor(spmm.csrmm), [0, 0, 1], [0], w=[2], x=[3]) == [0, 6]


def test_no_entries_and_no_rows(executor):
    kernel = executor(spmm.csrmm)
    assert multiply(kernel, [0, 0, 0], [], w=[], x=[3]) == [0, 0]
    assert multiply(kernel, [0], [], w=[], x=[3]) == []


def test_init_under_scatter(executor):
    edges, w = np.ones((2, 1, 1), "float32"), floats(2, 3).reshape(2, 1, 1)
    arguments = graphs.relation_arguments(edges, w, floats([1]))
    executor(graphs.relation_major)(**arguments)
    assert arguments["y"].tolist() == [[5]]


def test_absent_coordinate(executor):
    kernel = executor(spmm.dense_walk)
    assert multiply(kernel, [0, 1], [1], w=[5], x=[1, 10]) == [50]
    assert multiply(kernel, [0, 1], [0], w=[5], x=[1, 10]) == [5]
    # The entry after the first row's end has the column that is being looked for.
    assert multiply(kernel, [0, 1, 2], [0, 1], w=[5, 7], x=[1, 10]) == [5, 70]


def test_store_to_an_absent_coordinate(executor):
    copy = function(
        "a, b, indptr, indices",
        """
        I = T.dense_fixed(1)
        Col = T.dense_fixed(2)
        J = T.sparse_variable(I, (2, 1), (indptr, indices))
        A = T.match_sparse_buffer(a, (I, Col))
        B = T.match_sparse_buffer(b, (I, J))
        with T.sp_iter([I, Col], "SS", "copy") as [i, j]:
            B[i, j] = A[i, j]
        """,
    )
    memory = floats(-1, -2, -3)
    executor(copy)(floats([5, 9]), memory[1:2], ints(0, 1), ints(0))
    assert memory.tolist() == [-1, 5, -3]


def test_two_hops(executor):
    swap = np.array([[False, True], [True, False]])
    arguments = graphs.hop_arguments(swap, swap, floats([1], [10]))
    executor(graphs.hops)(**arguments)
    assert arguments["y"].tolist() == [[1], [10]]


def test_ragged_batch_product(executor):
    arguments = ragged.matmul_arguments([floats([1], [2])], [floats([3])])
    executor(ragged.bmm)(**arguments)
    assert arguments["z"].tolist() == [3, 6]


def test_softmax_of_large_scores(executor):
    out = garbage(2)
    executor(attention.softmax)(floats(1000, 1000), out, ints(0, 2), ints(0, 1), 1, 2, 2)
    assert out.tolist() == [0.5, 0.5]


def test_a_scattered_output_is_the_same_on_a_second_call(executor, rng):
    kernel = executor(spmm.transposed)
    arguments, expected = spmm.spmm_transposed.make(rng)
    for _ in range(2):
        kernel(**arguments)
        np.testing.assert_allclose(arguments["y"], expected["y"], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(executor, dtype):
    row_sum = function(
        "a, y, indptr, indices",
        f"""
        I = T.dense_fixed(1)
        J = T.sparse_variable(I, (4096, 4096), (indptr, indices))
        A = T.match_sparse_buffer(a, (I, J), "{dtype}")
        Y = T.match_sparse_buffer(y, (I,), "{dtype}")
        with T.sp_iter([I, J], "SR", "sum") as [i, j]:
            with T.init():
                Y[i] = 0.0
            Y[i] += A[i, j]
        """,
    )
    y = garbage(1, dtype)
    executor(row_sum)(np.ones(4096, dtype), y, ints(0, 4096), ints(*range(4096)))
    assert float(y[0]) == 4096


def test_unsorted_rows_are_refused_only_where_they_are_searched(executor):
    unsorted = {"indptr": [0, 2], "indices": [2, 0], "w": [5, 7], "x": [1, 0, 0]}
    assert multiply(executor(spmm.csrmm), **unsorted) == [7]
    with pytest.raises(InputError, match=r"indices.*sorted"):
        multiply(executor(spmm.dense_walk), **unsorted)


def test_repeated_column(executor):
    assert multiply(executor(spmm.csrmm), [0, 2], [1, 1], w=[2, 3], x=[0, 1]) == [5]
    y = garbage((1, 1))
    executor(spmm.ellmm)(w=floats([2, 3]), x=floats([0], [1]), y=y, indices=ints([1, 1]))
    assert y.tolist() == [[5]]


def test_a_row_of_repeats_may_be_longer_than_its_axis(executor):
    assert multiply(executor(spmm.csrmm), [0, 3], [0, 0, 0], w=[1, 2, 4], x=[10]) == [70]


@pytest.mark.parametrize(
    ("indptr", "indices", "culprit"),
    [
        pytest.param([0, 0, 0], [0, 1, 0], "indptr", id="entries in no row"),
        pytest.param([0, 1, 3], [0, 0, 2], "indices", id="column 2 of 2"),
        pytest.param([0, 1, 3], [0, -1, 1], "indices", id="negative index"),
        pytest.param([0, 4, 3], [0, 0, 1], "indptr", id="falling indptr"),
    ],
)
def test_broken_structure(executor, indptr, indices, culprit):
    kernel, y = executor(spmm.csrmm), garbage((2, 1))
    with pytest.raises(InputError, match=culprit):
        kernel(floats(1, 2, 3), floats([1], [1]), y, ints(*indptr), ints(*indices), 2, 2, 1, 3)
    np.testing.assert_array_equal(y, garbage((2, 1)))


def test_odd_sizes(executor, rng):
    kernel = executor(spmm.csrmm)
    for rows, cols, feat in [(5, 9, 1), (9, 5, 7), (4, 13, 33), (13, 4, 48), (6, 7, 96)]:
        mask = pattern(rng, rows, cols)
        a, x, y = values(rng, rows, cols) * mask, values(rng, cols, feat), garbage((rows, feat))
        kernel(w=a[mask], x=x, y=y, **csr_arguments(mask))
        np.testing.assert_allclose(y, a @ x, atol=1e-5)
