import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import sparsetir as st
from sparsetir.ops import EdgeSoftmax, edge_softmax
from sparsetir.runtime.arrays import numpy_dtype
from tests.ops.matrices import csr, random_dense, shuffled
from tests.ops.placement import fetch, put


def check(matrix, scores, target, tolerance):
    rows, expected = matrix.tocoo().row, scores.astype("float64")
    for row in set(rows):
        expected[rows == row] = scipy.special.softmax(expected[rows == row], axis=0)
    out = put(np.full(scores.shape, np.nan, scores.dtype), target)
    assert EdgeSoftmax(matrix, dtype=scores.dtype, target=target)(put(scores, target), out) is out
    assert_allclose(fetch(out).astype("float64"), expected, tolerance, tolerance / 1000)


@pytest.mark.parametrize("heads", [(), (1,), (3,)])
def test_each_entry_in_the_order_given(target, rng, heads):
    dense = random_dense(rng)
    for matrix in (csr(dense), shuffled(rng, dense), csr(dense).tocsc(), csr(0 * dense)):
        check(matrix, rng.normal(-300, 2, (matrix.nnz, *heads)).astype("float32"), target, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-13), ("float16", 1e-3), ("bfloat16", 8e-3)]
)
def test_other_types(rng, dtype, tolerance):
    matrix = shuffled(rng, random_dense(rng))
    check(matrix, rng.normal(size=(matrix.nnz, 2)).astype(numpy_dtype(dtype)), "cpu", tolerance)


def test_extreme_scores(target):
    inf, nan = np.inf, np.nan
    scores = np.float32([1000, 1000, -3e38, -3e38, -inf, 7, -inf, -inf, nan, 1, 3e38, -3e38])
    result = edge_softmax(csr(np.ones((6, 2))), put(scores, target), target=target)
    assert_array_equal(fetch(result), [0.5, 0.5, 0.5, 0.5, 0, 1, 0, 0, nan, nan, 1, 0])


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("scores", np.ones((2, 3), "float32")),
        ("scores", np.ones((3, 2))),
        ("out", np.ones(6, "float32")),
    ],
)
def test_a_wrong_argument_is_named(name, wrong):
    with pytest.raises(st.InputError, match=f"^{name} "):
        EdgeSoftmax(csr([[1, 1, 1]]))(**{"scores": np.ones((3, 2), "float32"), name: wrong})
