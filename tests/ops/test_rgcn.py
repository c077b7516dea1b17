import numpy as np
import pytest
import torch

import sparsetir as st
from sparsetir import ops
from tests.ops.placement import assert_close, put, run, sixteenths


def dense(src, dst, rel, x, w, values):
    adjacency = torch.zeros(len(w), len(x), len(x), dtype=torch.float64)
    edges = tuple(torch.tensor(ids, dtype=torch.int64) for ids in (rel, dst, src))
    adjacency.index_put_(edges, torch.tensor(values), accumulate=True)
    return torch.einsum("rij,jk,rko->io", adjacency, torch.tensor(x), torch.tensor(w)).numpy()


def graph(rng, nodes, edges):
    """With a hub, repeated edges, and a last relation that has none."""
    src, dst, rel = (rng.integers(0, end, edges) for end in (nodes, nodes, 3))
    dst[: edges // 2] = nodes - 1
    return src, dst, rel


@pytest.mark.parametrize(
    ("c_in", "c_out", "options"),
    [
        (5, 16, {}),
        (20, 37, {"dtype": "bfloat16"}),
        (1, 3, {"dtype": "float64", "deterministic": True}),
    ],
)
def test_matches_dense_torch(rng, target, c_in, c_out, options):
    for nodes, edges in [(1, 0), (1, 3), (150, 300)]:
        edge_list, x, w = (
            graph(rng, nodes, edges),
            sixteenths(rng, nodes, c_in),
            sixteenths(rng, 4, c_in, c_out),
        )
        plan = ops.RGCN(*edge_list, nodes, 4, c_in, c_out, target=target, **options)
        assert_close(run(plan, x, w), dense(*edge_list, x, w, np.ones(edges)), plan.dtype)


def test_values_follow_the_edge_list(rng, target):
    edge_list, x, w, values = (
        graph(rng, 70, 200),
        *(sixteenths(rng, *s) for s in [(70, 5), (4, 5, 16), (200,)]),
    )
    plan = ops.RGCN(*edge_list, 70, 4, 5, 16, target=target)
    assert_close(run(plan, x, w, values), dense(*edge_list, x, w, values), "float32")


def test_two_relations_into_one_node_both_count_and_padding_does_not(target):
    plan = ops.RGCN([1, 1], [1, 1], [0, 1], 2, 2, 5, 16, target=target)
    x, w = np.array([[np.inf] * 5, [1, 0, 0, 0, 0]]), np.ones((2, 5, 16)) * [[[2]], [[3]]]
    assert run(plan, x, w).tolist() == [[0] * 16, [5] * 16]


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2**11), ("bfloat16", 2**17)])
def test_a_row_is_not_rounded_before_its_product(target, dtype, large):
    plan = ops.RGCN([0, 1, 2], [0, 0, 0], [0, 0, 0], 3, 1, 20, 37, dtype=dtype, target=target)
    x, w = np.zeros((3, 20)), np.zeros((1, 20, 37))
    x[:, 0], x[:2, 19], w[0, 0], w[0, 19] = [large, 256, 0.5], [large, 256], 1, -1
    assert (run(plan, x, w)[0] == 0.5).all()
    w[0, 0, 36] = np.inf
    assert run(plan, x, w)[0].tolist() == [0.5] * 36 + [np.inf]


def test_float16_rows_may_leave_its_range(target):
    plan = ops.RGCN([0, 1], [0, 0], [0, 0], 2, 1, 20, 37, dtype="float16", target=target)
    x, w = np.ones((2, 20)), np.ones((1, 20, 37))
    assert (run(plan, x * 2**15, w * 2**-10)[0] == 1280).all()
    assert (run(plan, x * 2**-14, w * 2**14, [2**-14] * 2)[0] == 40 * 2**-14).all()
    values = put(np.ones(2, "float16"), target)
    values = torch.as_tensor(values).requires_grad_()
    x, w = (values.new_tensor(array) for array in (x * 2**-10, w * 2**12))
    st.torch.differentiable(plan)(x, w, values).sum().backward()
    assert values.grad.tolist() == [20 * 37 * 4] * 2


def test_one_call(rng):
    edge_list, x, w = graph(rng, 9, 20), sixteenths(rng, 9, 5), sixteenths(rng, 4, 5, 16)
    result = ops.rgcn(*edge_list, torch.tensor(x).float(), torch.tensor(w).float())
    assert_close(result.numpy(), dense(*edge_list, x, w, np.ones(20)), "float32")


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        (([2], [0], [0]), "src must lie in 0..1"),
        (([0], [-1], [0]), "dst must lie in"),
        (([0], [0], [3]), "rel must lie in 0..2"),
        (([0, 1], [0], [0]), "dst has 1"),
        (([0.5], [0], [0]), "src must hold integers"),
    ],
)
def test_bad_edges(edges, cause):
    with pytest.raises(st.InputError, match=cause):
        ops.RGCN(*edges, 2, 3, 5, 16)
