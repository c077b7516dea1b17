"""A gated message function, written in the language and trained through its derived gradient.

Usage: python examples/own_message.py [MATRIX_FILE]
"""

import sys

import scipy.sparse
import torch

import sparsetir as st
from sparsetir.script import tir as T

FEAT = 16


@T.prim_func
def gated(
    x: T.handle,
    gate: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    nodes: T.int32,
    edges: T.int32,
):
    I = T.dense_fixed(nodes)
    J = T.sparse_variable(I, (nodes, edges), (indptr, indices), sorted=False)
    F = T.dense_fixed(FEAT)
    X = T.match_sparse_buffer(x, (I, F))
    Gate = T.match_sparse_buffer(gate, (F,))
    Y = T.match_sparse_buffer(y, (I, F))
    with T.sp_iter([I, J, F], "SRS", "gated") as [i, j, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] += T.sigmoid(Gate[f] * (X[j, f] - X[i, f])) * X[j, f]


def in_plain_torch(graph, x, gate):
    """The same, with a message stored for each edge."""
    target, source = (torch.tensor(ids).long() for ids in graph.tocoo().coords)
    messages = torch.sigmoid(gate * (x[source] - x[target])) * x[source]
    return torch.zeros_like(x).index_add(0, target, messages)


def main(rows=2000, path=None):
    graph = st.io.load_matrix(path) if path else scipy.sparse.random(rows, rows, 8 / rows, "csr")
    layer = st.torch.differentiable(gated, outputs=["Y"]).bind(
        indptr=graph.indptr.astype("int32"), indices=graph.indices.astype("int32")
    )
    torch.manual_seed(0)
    x, hidden = torch.randn(graph.shape[0], FEAT), torch.linspace(-1, 1, FEAT)
    wanted = in_plain_torch(graph, x, hidden)

    gate = torch.zeros(FEAT, requires_grad=True)
    optimizer = torch.optim.Adam([gate], lr=0.1)
    for step in range(150):
        optimizer.zero_grad()
        loss = (layer(X=x, Gate=gate) - wanted).square().mean()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.5f}")
    torch.testing.assert_close(gate.detach(), hidden, atol=0.02, rtol=0)
    print("the trained gate matches the hidden one")


if __name__ == "__main__":
    main(path=sys.argv[1] if len(sys.argv) > 1 else None)
