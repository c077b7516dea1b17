import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir.ops import SDDMM, sddmm
from tests.ops.matrices import csr, integers, random_dense, shuffled
from tests.ops.placement import fetch, put

FEAT = 33


def call(plan, x, y):
    out = put(np.full(plan.nnz, np.nan, x.dtype), plan.target)
    assert plan(put(x, plan.target), put(y, plan.target), out=out) is out
    return fetch(out)


@pytest.mark.parametrize("name", ["csr", "bsr"])
def test_each_entry_in_the_order_given(target, rng, name):
    dense, x, y = random_dense(rng), integers(rng, 37, FEAT), integers(rng, 45, FEAT)
    for matrix in (csr(dense), shuffled(rng, dense), csr(dense).tocsc(), csr(0 * dense)):
        plan = SDDMM(matrix, FEAT, name, target=target)
        assert plan.format == name
        assert_array_equal(call(plan, x, y), (x @ y.T)[matrix.tocoo().coords])


def test_a_long_sum_in_half_precision(target):
    ones = np.ones((1, 4096), "float16")
    result = sddmm(csr([[7]]), put(ones, target), put(ones, target), format="csr", target=target)
    assert_array_equal(fetch(result), np.float16([4096]), strict=True)


@pytest.mark.parametrize(
    ("name", "shape"), [("X", (2, FEAT + 1)), ("Y", (2, FEAT)), ("out", (3,)), ("Y", (FEAT, 3))]
)
def test_a_wrong_argument_is_named_and_nothing_is_written(name, shape):
    shapes = {"X": (2, FEAT), "Y": (3, FEAT), "out": (2,), name: shape}
    arguments = {key: np.full(value, 9, "float32") for key, value in shapes.items()}
    with pytest.raises(st.InputError, match=rf"\b{name}\b"):
        SDDMM(csr([[0, 1, 0], [1, 0, 0]]), FEAT)(**arguments)
    assert (arguments["out"] == 9).all()
