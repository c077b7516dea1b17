import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import sparsetir as st
from sparsetir import ops
from sparsetir.runtime.arrays import numpy_dtype
from tests.ops.matrices import integers
from tests.ops.placement import fetch, put

CHANNELS = 6
# The grid, the kernel, the stride and the padding.
WINDOWS = [((11,), 3, None, 0), ((7, 6), (3, 2), (2, 1), (1, 0)), ((5, 4, 6), 3, 2, 1)]


def cloud(rng, shape):
    coords = rng.permutation(np.argwhere(rng.random((2, *shape)) < 0.3))
    return coords, integers(rng, len(coords), CHANNELS)


def pooled_densely(coords, x, shape, mode, *window):
    """The sites whose windows hold an input, and their values."""
    largest, mean = (getattr(functional, f"{name}_pool{len(shape)}d") for name in ("max", "avg"))
    values, occupied = (
        torch.tensor(ops.to_dense(coords, rows.astype("float64"), shape))
        for rows in (x, np.ones_like(x))
    )
    share = mean(occupied, *window)
    if mode == "max":
        result = largest(values.masked_fill(occupied == 0, -np.inf), *window)
    else:
        result = mean(values, *window) / share
    is_met = (share[:, 0] > 0).numpy()
    return np.argwhere(is_met), result.movedim(1, -1).numpy()[is_met], is_met.shape[1:]


def check_against_dense_torch(rng, mode, dtype, target):
    for shape, kernel, stride, padding in WINDOWS:
        coords, x = cloud(rng, shape)
        sites, expected, out_shape = pooled_densely(coords, x, shape, mode, kernel, stride, padding)
        plan = ops.SparsePool(
            coords, shape, CHANNELS, kernel, mode, stride, padding, dtype=dtype, target=target
        )
        assert plan.out_shape == out_shape
        assert_array_equal(plan.out_coords, sites)
        out = put(np.full(expected.shape, np.nan, dtype), target)
        assert plan(put(x.astype(dtype), target), out=out) is out
        assert_array_equal(fetch(out), expected.astype(dtype))


def test_max(rng, target):
    check_against_dense_torch(rng, "max", "float32", target)


def test_avg(rng):
    check_against_dense_torch(rng, "avg", "float16", "cpu")


@pytest.mark.parametrize(("mode", "dtype"), [("avg", "float64"), ("max", "bfloat16")])
def test_one_call_leaves_empty_sites_out(mode, dtype):
    x = np.array([[-1], [-2], [-3]], numpy_dtype(dtype))
    result, sites = ops.sparse_pool([[0, 0], [0, 1], [1, 4]], 6, x, 3, mode)
    assert result.dtype == x.dtype and sites.tolist() == [[0, 0], [1, 1]]
    assert_allclose(result.astype(float), [[-1 if mode == "max" else -1.5], [-3]])


@pytest.mark.parametrize("coords", [np.empty((0, 2), int), np.array([[0, 4]])])
def test_no_site_in_any_window(coords):
    x = np.ones((len(coords), CHANNELS), "float32")
    assert ops.SparsePool(coords, 5, CHANNELS, 2)(x).shape == (0, CHANNELS)


def test_the_inverse_returns_to_the_sites_of_the_input(rng):
    coords, x = cloud(rng, (6, 7))
    plan = ops.SparsePool(coords, (6, 7), CHANNELS, 2)
    assert plan.neighbour_map is ops.SparsePool(coords, (6, 7), CHANNELS, 2).neighbour_map
    back, pooled, w = plan.inverse(CHANNELS, 2), plan(x), integers(rng, CHANNELS, 2, 2, 2)
    assert_array_equal(back.out_coords, coords)
    dense = torch.tensor(ops.to_dense(plan.out_coords, pooled, plan.out_shape))
    expected = functional.conv_transpose2d(dense, torch.tensor(w), stride=2, output_padding=(0, 1))
    assert_array_equal(back(pooled, w), expected.movedim(1, -1).numpy()[tuple(coords.T)])


def test_bad_input_is_named():
    assert "mode" in ops.SparsePool.is_applicable([[0, 1]], 4, CHANNELS, 2, "min").reason
    assert "duplicate" in ops.SparsePool.is_applicable([[0, 1], [0, 1]], 4, CHANNELS, 2).reason
    with pytest.raises(st.InputError, match=r"\bX\b"):
        ops.SparsePool([[0, 1]], 4, CHANNELS, 2)(np.ones((2, CHANNELS), "float32"))
