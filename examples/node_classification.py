"""Trains a two-layer GCN, GraphSAGE or GAT to label the nodes of a graph.

    python examples/node_classification.py --model gat --seeds 5 cora.npz

PATH is a graph that `sparsetir.io.load_matrix` reads. Beside `cora.npz` lies `cora_nodes.npz`,
with features `x`, classes `y`, and the node ids `train`, `val` and `test`. With no PATH, a graph
of communities is generated.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import sparsetir as st
from sparsetir.torch.nn import GATConv, GCNConv, SAGEConv


class Model(torch.nn.Module):
    """The sizes and rates are those that are usual for citation graphs."""

    def __init__(self, kind, features, classes):
        super().__init__()
        if kind == "gat":
            self.first = GATConv(features, 8, heads=8, dropout=0.6)
            self.second = GATConv(64, classes, dropout=0.6)
            self.activation, self.dropout, self.rate = F.elu, 0.6, 0.005
        else:
            layer = GCNConv if kind == "gcn" else SAGEConv
            self.first, self.second = layer(features, 16), layer(16, classes)
            self.activation, self.dropout, self.rate = F.relu, 0.5, 0.01

    def forward(self, x, edge_index):
        """`x` is sparse, so that dropout draws no numbers for its zeros."""
        kept = F.dropout(x.values(), self.dropout, self.training)
        x = torch.zeros(x.shape).index_put_(tuple(x.indices()), kept)
        x = self.activation(self.first(x, edge_index))
        return self.second(F.dropout(x, self.dropout, self.training), edge_index)


def loaded(path):
    path = Path(path)
    with np.load(path.with_name(f"{path.name.partition('.')[0]}_nodes.npz")) as nodes:
        data = {name: torch.from_numpy(array) for name, array in nodes.items()}
    edges = np.stack(st.io.load_matrix(path).tocoo().coords)
    return data | {"edge_index": torch.from_numpy(edges)}


def generated(rows, classes=4, words=32):
    """Most edges stay within a class, and each class has some favourite words."""
    torch.manual_seed(0)
    y, sources = torch.arange(rows) % classes, torch.randint(rows, (4 * rows,))
    strays = torch.rand(sources.shape) < 0.05
    peers = classes * torch.randint(rows // classes, sources.shape) + y[sources]
    edges = torch.stack([sources, torch.where(strays, torch.randint_like(peers, rows), peers)])
    x = torch.rand(rows, words) < 0.1 + 0.4 * (torch.arange(words) % classes == y[:, None])
    split = dict(zip(("train", "val", "test"), torch.arange(rows).tensor_split(3), strict=True))
    return {"x": x, "y": y, "edge_index": torch.cat([edges, edges.flip(0)], 1), **split}


def trained_accuracy(kind, data, seed, epochs):
    """The test accuracy at the epoch with the best validation accuracy."""
    torch.manual_seed(seed)
    x, y = F.normalize(data["x"].float(), p=1).to_sparse(), data["y"].long()
    model, train = Model(kind, x.shape[1], int(y.max()) + 1), data["train"]
    optimiser = torch.optim.Adam(model.parameters(), model.rate, weight_decay=5e-4)
    history = []
    for _ in range(epochs):
        optimiser.zero_grad()
        F.cross_entropy(model.train()(x, data["edge_index"])[train], y[train]).backward()
        optimiser.step()
        with torch.no_grad():
            is_right = model.eval()(x, data["edge_index"]).argmax(1) == y
        history.append([is_right[data[part]].float().mean().item() for part in ("val", "test")])
    return max(reversed(history), key=lambda accuracies: accuracies[0])[1]


def main(rows=2000, path=None, models=("gcn", "sage", "gat"), seeds=1, epochs=None):
    data = generated(rows) if path is None else loaded(path)
    epochs = epochs or (60 if path is None else 200)
    for kind in models:
        found = [trained_accuracy(kind, data, seed, epochs) for seed in range(seeds)]
        mean, each = statistics.mean(found), ", ".join(f"{x:.1%}" for x in found)
        assert path is not None or mean > 0.7, f"{kind} did not learn the communities"
        print(f"{kind}: matches {mean:.1%} of the test labels (by seed: {each})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", nargs="?", metavar="PATH")
    parser.add_argument("--model", choices=["gcn", "sage", "gat"], help="default: each in turn")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int, help="default: 200, or 60 with no PATH")
    given = parser.parse_args()
    chosen = {"models": [given.model]} if given.model else {}
    main(path=given.path, seeds=given.seeds, epochs=given.epochs, **chosen)
