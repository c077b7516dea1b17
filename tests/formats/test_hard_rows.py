"""Inputs that sparse libraries have got wrong, in every format. Each build serves all of them."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetir as st
from tests.formats.subjects import (
    EXACT,
    FORMATS,
    SPMM,
    csr,
    matrix,
    multiplied,
    numbers,
    product_of,
)

TARGETS = ["cpu", "cuda-sim"]
ROWS = {
    "empty row": (csr([2], [0], [0, 0, 1], 1), [3], [0, 6]),
    "two column parts": (csr([1, 1], [0, 1], [0, 2], 2), [1, 10], [11]),
    "weights and padding": (csr([2, 3, 4], [0, 1, 2], [0, 3], 7), [1] * 7, [9]),
    "no entries": (csr([], [], [0, 0, 0], 2), [1, 1], [0, 0]),
    "no rows": (csr([], [], [0], 2), [1, 1], []),
    "unsorted": (csr([5, 7], [2, 0], [0, 2], 3), [1, 0, 0], [7]),
    "repeated column": (csr([2, 3], [1, 1], [0, 2], 2), [0, 1], [5]),
}


@functools.cache
def compiled(name, target, func):
    return st.build(FORMATS[name](ROWS["empty row"][0]).decompose(func, "A"), target)


def product(name, target, A, x, func=SPMM):
    return multiplied(compiled(name, target, func), FORMATS[name](A), x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FORMATS)
def test_spmm(name, target, rng):
    for row, (A, x, expected) in ROWS.items():
        assert product(name, target, A, x).ravel().tolist() == expected, row

    if name in EXACT or name == "srbcrs":
        A = csr([2, 1, 1, 1], [1, 1, 2, 3], [0, 1, 4], 4)
        assert product(name, target, A, [np.inf, 1, 1, 1]).ravel().tolist() == [2, 3]

    A = matrix(rng)
    kernel = FORMATS[name](A).bind(compiled(name, target, SPMM), "A")
    for feat in (1, 7, 33, 48, 96):
        x, y = numbers(rng, 7, feat), np.full((11, feat), np.nan, "float32")
        for _ in range(2):
            kernel(X=x, Y=y)
            assert_array_equal(y, A @ x)


LARGEST = product_of("Y[i, f] = T.max(Y[i, f], A[i, j] * X[j, f])", start="-100.0")


@pytest.mark.parametrize(("name", "target"), [("ell", "cpu"), ("hyb", "cuda-sim")])
def test_padding_stays_out_of_a_max(name, target):
    A = csr([1, 1, 2], [0, 0, 1], [0, 0, 1, 3], 3)
    assert product(name, target, A, [-3, -1, 0], LARGEST).ravel().tolist() == [-100, -3, -2]


@pytest.mark.parametrize("target", ["interpret", "cpu"])
@pytest.mark.parametrize("name", ["coo", "hyb"])
def test_half_precision_sums_are_kept_wide(name, target):
    source = SPMM.script().replace("float32", "float16")
    func, count = st.script.from_source(source), 4096
    stored = FORMATS[name](csr(np.ones(count), range(count), [0, count], count))
    func = stored.decompose(func, "A")
    kernel = st.interpret(func) if target == "interpret" else st.build(func, target)
    y = np.empty((1, 1), "float16")
    stored.bind(kernel, "A")(X=np.ones((count, 1), "float16"), Y=y)
    assert y.item() == count
