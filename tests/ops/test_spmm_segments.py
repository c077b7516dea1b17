"""SpMM over rows that are cut into segments."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from sparsetir.ops import SpMM
from tests.ops.matrices import csr, integers, random_dense, reduced, shuffled
from tests.ops.placement import call


def planned(matrix, feat, target, reduce="sum", dtype="float32", **config):
    config = {"segment": 4, **config}
    return SpMM(matrix, feat, reduce, "segments", dtype=dtype, target=target, config=config)


def test_values_follow_the_given_order_and_strips_need_not_divide(target, rng):
    matrix, x = shuffled(rng, random_dense(rng)), integers(rng, 45, 44)
    plan, values = planned(matrix, 44, target, tile=16, ahead=3), integers(rng, matrix.nnz)
    assert_array_equal(call(plan, x), matrix @ x)
    other = scipy.sparse.coo_array((values, matrix.coords), matrix.shape)
    assert_array_equal(call(plan, x, values), other @ x)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_cut_whole_and_empty_rows(target, rng, reduce):
    with_nan = np.float32([[1, 1]] * 7 + [[np.nan, -3]] * 2)
    for dense, x in [
        (random_dense(rng), integers(rng, 45, 2)),
        (np.tri(9), with_nan),
        (np.eye(3), -np.ones((3, 2), "float32")),
        (np.zeros((2, 3)), np.ones((3, 2), "float32")),
        (np.zeros((0, 3)), np.ones((3, 2), "float32")),
    ]:
        actual = call(planned(csr(dense), 2, target, reduce), x)
        assert_allclose(actual, reduced(dense, x, reduce), rtol=1e-6)


def test_the_parts_of_a_long_row_stay_in_float32(target):
    x = np.repeat(np.float16([[4e4], [-4e4], [1]]), [4, 4, 4096], axis=0).repeat(8, axis=1)
    plan = planned(csr(np.ones((1, len(x)))), 8, target, dtype="float16")
    assert_array_equal(call(plan, x), np.full((1, 8), 4096))
