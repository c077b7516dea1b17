"""An Inf or a NaN reaches what it reaches entry by entry, whatever tiles a plan computes in."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsetir as st
from sparsetir import ops
from tests.ops.matrices import FORMATS, integers, random_dense, shuffled
from tests.ops.placement import fetch, put, run, sixteenths

ODD = (np.nan, np.inf, -np.inf)


def by_entries(matrix, values, x):
    out = np.zeros((matrix.shape[0], x.shape[1]))
    with np.errstate(invalid="ignore"):
        np.add.at(out, matrix.coords[0], values[:, None] * x[matrix.coords[1]])
    return out


def with_gradients(plan, grad, *inputs):
    """The result and each input's gradient, in float64."""
    grad, *inputs = (
        torch.as_tensor(put(x.astype("float32"), plan.target)) for x in (grad, *inputs)
    )
    inputs = [x.to(getattr(torch, plan.dtype)).requires_grad_() for x in inputs]
    out = st.torch.differentiable(plan)(*inputs)
    found = torch.autograd.grad(out, inputs, grad.to(out.dtype))
    return [fetch(x.detach().double()) for x in (out, *found)]


@pytest.mark.parametrize(
    ("name", "dtype", "feat"),
    [("bsr", "float32", 6), ("dbsr", "float16", 40), ("srbcrs", "float16", 6)],
)
def test_spmm(target, rng, name, dtype, feat):
    matrix, x = shuffled(rng, random_dense(rng)), integers(rng, 45, feat)
    x[[3, 20, 44], [0, 2, feat - 1]] = ODD
    plan = ops.SpMM(FORMATS[name](matrix), feat, dtype=dtype, target=target)
    assert_array_equal(run(plan, x), by_entries(matrix, matrix.data, x))
    values = integers(rng, matrix.nnz)
    values[:3] = ODD
    assert_array_equal(run(plan, x, values), by_entries(matrix, values, x))


def test_a_stored_zero_meets_an_inf_and_repeats_do_not_overflow(target):
    entries = ([0, 40000, 40000], ([0, 2, 2], [0, 1, 1]))
    matrix, x = scipy.sparse.coo_array(entries, (37, 45)), np.full((45, 6), 0.25)
    plan = ops.SpMM(FORMATS["srbcrs"](matrix), 6, dtype="float16", target=target)
    assert run(plan, x)[:3, 0].tolist() == [0, 0, 20000]
    x[0] = np.inf
    assert_array_equal(run(plan, x)[:3, 0], [np.nan, 0, 20000])


@pytest.mark.parametrize("operator", ["mean", "sddmm"])
def test_gradients_over_blocks(target, rng, operator):
    matrix = scipy.sparse.bsr_array(np.kron(np.tri(3), np.ones((4, 4))), blocksize=(4, 4))
    x, y, entries = integers(rng, 12, 6), integers(rng, 12, 6), integers(rng, matrix.nnz)
    x[[0, 5, 11], [0, 1, 2]] = y[[1, 6, 9], [3, 4, 5]] = ODD
    gappy = st.formats.BSR.from_matrix(matrix, 8)
    if operator == "mean":
        plans = [ops.SpMM(gappy, 6, "mean", name, target=target) for name in ("bsr", "csr")]
        found = [with_gradients(plan, y, x, entries) for plan in plans]
    else:
        plans = [ops.SDDMM(gappy, 6, name, target=target) for name in ("bsr", "csr")]
        found = [with_gradients(plan, entries, x, y) for plan in plans]
    for actual, expected in zip(*found, strict=True):
        assert np.isfinite(expected).any() and not np.isfinite(expected).all()
        assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_and_its_gradients(target, rng, dtype):
    seen = ops.masks.sliding_window(40, 2).toarray()[:, :37]
    mask, options = scipy.sparse.csr_array(seen), {"dtype": dtype, "target": target}
    plans = [ops.SparseAttention(mask, 4, 22, 2, format=f, **options) for f in ("bsr", "csr")]
    for spoilt in range(4):
        arrays = [sixteenths(rng, *s, 22) for s in [(40, 4), (40, 4), (37, 2), (37, 2)]]
        arrays[spoilt][[4, 18, -1], [0, 1, 1], [0, 7, 21]] = ODD
        for actual, expected in zip(*(with_gradients(p, *arrays) for p in plans), strict=True):
            assert np.isfinite(expected[[11, 26]]).all()
            assert_allclose(actual, expected, atol=1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("format", ["csr", "bsr"])
def test_an_infinite_score_acts_as_in_edge_softmax(target, format):
    plan = ops.SparseAttention(ops.masks.causal(3), 4, 22, 2, format=format, target=target)
    k = np.ones((3, 2, 22))
    k[0], k[2] = -np.inf, np.inf
    assert_array_equal(run(plan, np.ones((3, 4, 22)), k, np.ones_like(k))[:, 0, 0], [0, 1, np.nan])


def test_the_padding_of_a_convolution_and_its_gradients(target, rng):
    coords = [[0, x] for x in (0, 1, 2, 5, 6, 9)]
    plan = ops.SparseConv(coords, 10, 3, 5, 3, submanifold=True, dtype="float16", target=target)
    for spoilt in range(3):
        grad, x, w = arrays = [integers(rng, *shape) for shape in [(6, 5), (6, 3), (5, 3, 3)]]
        arrays[spoilt][(0,) * arrays[spoilt].ndim] = np.nan
        y, dx, dw = expected = [np.zeros_like(array) for array in arrays]
        for source, row, tap in zip(*plan.neighbour_map.pairs(), strict=True):
            y[row] += (w[:, :, tap] * x[source]).sum(1)
            dx[source] += (grad[row, :, None] * w[:, :, tap]).sum(0)
            dw[:, :, tap] += np.outer(grad[row], x[source])
        for actual, wanted in zip(with_gradients(plan, *arrays), expected, strict=True):
            assert_array_equal(actual, wanted)


def test_exports_keep_a_nan_to_its_rows(tmp_path):
    mask, x = ops.masks.causal(40), np.ones((40, 4, 22), "float32")
    x[-1] = np.nan
    calls = [
        (ops.SparseAttention(mask, 4, 22, 2, format="bsr"), [x, x[:, :2], x[:, :2]]),
        (ops.SpMM(mask.tocsc(), 6, format="bsr"), [x[:, 0, :6], np.ones(mask.nnz, "float32")]),
    ]
    for plan, arrays in calls:
        plan.export(tmp_path / "plan")
        out = st.runtime.load(tmp_path / "plan")(*arrays)
        assert np.isfinite(out[:-1]).all() and np.isnan(out[-1]).all()
