"""Embeds the nodes of a knowledge graph with two relational layers.

    python examples/rgcn_inference.py [PATH]

PATH is an .npz of the arrays `src`, `dst` and `rel`, and the integers `num_nodes` and `num_rels`.
With no PATH, a graph is generated.
"""

import sys

import numpy as np
import torch

from sparsetir.torch.nn import RGCNConv

WIDTH = 32


def by_hand(layer, x, edge_index, edge_type, node):
    """One node's result: for each relation, its weight applied to the neighbours' mean."""
    is_incoming = edge_index[1] == node
    out = x[node] @ layer.root + layer.bias
    for relation in edge_type[is_incoming].unique():
        neighbours = edge_index[0, is_incoming & (edge_type == relation)]
        out += x[neighbours].mean(0) @ torch.tensordot(layer.comp[relation], layer.weight, 1)
    return out


@torch.inference_mode()
def main(rows=10_000, path=None):
    torch.manual_seed(0)
    if path is None:
        relations = 12
        src, dst, rel = (torch.randint(end, (8 * rows,)) for end in (rows, rows, relations))
    else:
        with np.load(path) as graph:
            src, dst, rel = (torch.from_numpy(graph[name]).long() for name in ("src", "dst", "rel"))
            rows, relations = int(graph["num_nodes"]), int(graph["num_rels"])
    # Each edge also runs backwards, under a relation of its own.
    edge_index = torch.stack([torch.cat([src, dst]), torch.cat([dst, src])])
    edge_type = torch.cat([rel, rel + relations])

    first, second = (RGCNConv(WIDTH, WIDTH, 2 * relations, num_bases=8) for _ in range(2))
    hidden = first(torch.randn(rows, WIDTH), edge_index, edge_type).relu()
    out = second(hidden, edge_index, edge_type)

    for node in torch.randint(rows, (20,)):
        expected = by_hand(second, hidden, edge_index, edge_type, node)
        torch.testing.assert_close(out[node], expected, rtol=1e-4, atol=1e-4)
    print(f"{rows:,} nodes, {len(edge_type):,} edges: a sample of 20 nodes matches plain torch")


if __name__ == "__main__":
    main(path=sys.argv[1] if len(sys.argv) > 1 else None)
