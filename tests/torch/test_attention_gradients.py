"""The backward passes of attention, the edge softmax and RoPE."""

import pytest
import torch

import sparsetir as st
from sparsetir import ops
from tests.ops.placement import assert_close, fetch, put, sixteenths
from tests.torch.checks import check_gradients, check_registration
from tests.torch.conftest import needs_gpu
from tests.torch.dense_attention import attention, random_mask, rotated

INDPTR = [0, 2, 2, 5]


def on_gpu(*case):
    return pytest.param("cuda", *case, marks=needs_gpu)


def assert_same_gradients(plan, reference, arrays, rng):
    """Runs the hooks on NumPy arrays, which the simulator takes too."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = reference(*leaves)
    grad = sixteenths(rng, *expected.shape)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(grad))
    grad, *inputs = (put(array.astype(plan.dtype), plan.target) for array in (grad, *arrays))
    results = plan._forward(*inputs)
    found = plan._backward(grad, inputs, [results[k] for k in plan._kept], [True] * len(inputs))
    for ours, theirs in zip([results[0], *found], [expected.detach(), *wanted], strict=True):
        assert_close(fetch(ours).astype("float64"), theirs.numpy(), plan.dtype)


@pytest.mark.parametrize(
    ("target", "format", "dtype", "head_dim"),
    [
        ("cpu", "csr", "float64", 6),
        ("cpu", "bsr", "float64", 6),
        ("cuda-sim", "csr", "bfloat16", 22),
        ("cuda-sim", "bsr", "float32", 22),
        ("cuda-sim", "bsr", "float16", 22),
        on_gpu("csr", "bfloat16", 22),
        on_gpu("bsr", "float32", 22),
        on_gpu("bsr", "float32", 128),
        on_gpu("bsr", "float16", 64),
        on_gpu("bsr", "bfloat16", 128),
    ],
)
def test_attention_matches_dense_torch(rng, target, format, dtype, head_dim):
    for queries, keys, entries, scale in [(3, 2, 0, None), (37, 70, 250, None), (66, 5, 90, -2.0)]:
        mask = random_mask(rng, queries, keys, entries)
        plan = ops.SparseAttention(mask, 4, head_dim, 2, scale, format, dtype=dtype, target=target)
        arrays = [sixteenths(rng, *s, head_dim) for s in [(queries, 4), (keys, 2), (keys, 2)]]
        assert_same_gradients(
            plan, lambda *qkv, m=mask, s=scale: attention(m.toarray(), *qkv, s), arrays, rng
        )


@pytest.mark.parametrize("format", ["csr", "bsr"])
def test_large_scores_give_finite_gradients(rng, format):
    mask = random_mask(rng, 40, 40, 200)
    plan = ops.SparseAttention(mask, 4, 6, 2, 4096.0, format, dtype="float64")
    leaves = [torch.tensor(sixteenths(rng, 40, h, 6), requires_grad=True) for h in (4, 2, 2)]
    ours = torch.autograd.grad(st.torch.differentiable(plan)(*leaves).sum(), leaves)
    theirs = torch.autograd.grad(attention(mask.toarray(), *leaves, 4096.0).sum(), leaves)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("target", "dtype"), [("cuda-sim", "float16"), on_gpu("float16")])
def test_softmax_and_rope_match_dense_torch(rng, target, dtype):
    mask = random_mask(rng, 4, 5, 120)
    same_row = torch.tensor(mask.row[:, None] == mask.row).double()
    plan = ops.EdgeSoftmax(mask, dtype=dtype, target=target)
    scores = [sixteenths(rng, mask.nnz, 2)]
    assert_same_gradients(plan, lambda s: s.exp() / (same_row @ s.exp()), scores, rng)

    plan = ops.RoPE(INDPTR, 4, 6, 4, "interleaved", dtype=dtype, target=target)
    arrays = [sixteenths(rng, *shape) for shape in [(5, 4, 6), (3, 2), (7, 2)]]
    assert_same_gradients(plan, lambda *xs: rotated(INDPTR, *xs, "interleaved"), arrays, rng)


@pytest.fixture(params=["attention", "softmax", "rope"])
def case(request, rng, device):
    """A differentiable plan, and its inputs."""
    mask, options = random_mask(rng, 4, 3, 6), {"dtype": "float64", "target": device}
    if request.param == "attention":
        plan = ops.SparseAttention(mask, 4, 6, 2, **options)
        shapes = [(4, 4, 6), (3, 2, 6), (3, 2, 6)]
    elif request.param == "softmax":
        plan, shapes = ops.EdgeSoftmax(mask, **options), [(mask.nnz, 2)]
    else:
        plan, shapes = ops.RoPE(INDPTR, 4, 6, 4, **options), [(5, 4, 6), (4, 2), (4, 2)]
    inputs = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    return st.torch.differentiable(plan), inputs


def test_gradcheck_and_opcheck(case):
    function, inputs = case
    check_gradients(function, *inputs)
    check_registration(function, *inputs)


def test_one_graph_and_any_strides(case):
    function, inputs = case
    expected = function(*inputs)
    grad = torch.randn_like(expected[..., :1]).expand_as(expected)
    wanted = torch.autograd.grad(expected, inputs, grad.contiguous())
    compiled = torch.compile(lambda *xs: function(*xs), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs, grad), wanted)
    for k, needed in enumerate(inputs):
        strided = [(x if x is needed else x.detach()).mT.contiguous().mT for x in inputs]
        (found,) = torch.autograd.grad(function(*strided), needed, grad)
        torch.testing.assert_close(found, wanted[k])
