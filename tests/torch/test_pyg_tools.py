"""PyG's converter and explainers give with our layers what they give with its own."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import explain
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import sparsetir as st
from sparsetir.torch import nn

# It has a repeated edge, a self loop, and a node that receives nothing.
EDGES = torch.tensor([[0, 1, 1, 2, 3, 3, 4], [1, 2, 2, 0, 3, 0, 2]])
# As many edges as messages, where PyG applies the mask in the order of the messages.
ALL_LOOPED = torch.tensor([[4, 0, 3, 1, 2, 1, 0], [4, 1, 3, 2, 2, 1, 0]])
KINDS = torch.tensor([0, 1, 1, 0, 1, 0, 1])
WEIGHTS = torch.linspace(1, 2, 7, dtype=torch.float64)

# PyG cannot explain this layer if its base class, RGCNConv, was made first in the process.
pyg.FastRGCNConv(1, 1, 1)


class Model(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def pair(name, *args, **options):
    torch.manual_seed(0)
    theirs = getattr(pyg, name)(*args, **options).double()
    ours = getattr(nn, name.removeprefix("Fast"))(*args, **options).double()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def features(nodes=5):
    return torch.randn(nodes, 4, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "options", "graph"),
    [
        ("GCNConv", {"improved": True}, [EDGES]),
        ("GCNConv", {"improved": True}, [EDGES, WEIGHTS]),
        ("GCNConv", {}, [ALL_LOOPED]),
        ("GCNConv", {"normalize": False}, [EDGES]),
        ("SAGEConv", {}, [EDGES]),
        ("SAGEConv", {"aggr": "max"}, [EDGES]),
        ("GATConv", {"heads": 2}, [EDGES]),
        ("GATConv", {"heads": 2, "add_self_loops": False}, [EDGES]),
        ("FastRGCNConv", {"num_relations": 2}, [EDGES, KINDS]),
    ],
)
def test_edge_masks(name, options, graph, device):
    layers, x, mask = pair(name, 4, 4, **options), features(), torch.randn(7, dtype=torch.float64)
    check_masked(layers, x.to(device).requires_grad_(), mask, graph, device)


def test_edge_masks_over_ids(device):
    check_masked(pair("FastRGCNConv", 5, 4, 2), None, WEIGHTS.clone(), [EDGES, KINDS], device)


def check_masked(layers, x, mask, graph, device):
    mask, graph = torch.nn.Parameter(mask.to(device)), [part.to(device) for part in graph]
    found = []
    for layer in layers:
        set_masks(layer.to(device), mask, graph[0])
        out = layer(x, *graph)
        gradients = torch.autograd.grad(out.square().sum(), [mask] if x is None else [mask, x])
        clear_masks(layer)
        found.append((out, gradients, layer(x, *graph)))
    assert_close(*found)


def explained(layer, algorithm, x):
    torch.manual_seed(0)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = explain.Explainer(Model(layer), algorithm, "model", config, edge_mask_type="object")
    return explainer(x, EDGES, index=2).edge_mask


def test_an_explainer_learns_the_same_mask():
    x = features()
    masks = [explained(layer, explain.GNNExplainer(3), x) for layer in pair("GCNConv", 4, 4)]
    assert masks[0].any()
    assert_close(*masks)


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv"])
def test_to_hetero(name):
    x = {"author": features(3), "paper": features()}
    edges = {
        ("author", "writes", "paper"): torch.tensor([[0, 1, 2, 2], [0, 0, 1, 4]]),
        ("paper", "names", "author"): torch.tensor([[0, 4], [1, 2]]),
        ("paper", "cites", "paper"): EDGES,
    }
    options = {"heads": 2, "add_self_loops": False} if name == "GATConv" else {}
    ours, theirs = (
        pyg.to_hetero(Model(layer), (list(x), list(edges)))
        for layer in pair(name, (4, 4), 4, **options)
    )
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, edges), theirs(x, edges))


def test_tools_that_need_the_messages_are_refused():
    layer = nn.GATConv(4, 4, add_self_loops=False)
    with pytest.raises(st.InputError, match="stores no message"):
        pyg.to_hetero_with_bases(Model(layer), (["a"], [("a", "to", "a")]), 2)
    for algorithm in (explain.AttentionExplainer(), explain.GraphMaskExplainer(1, 1, log=False)):
        with pytest.raises(st.InputError, match="stores no message"):
            explained(nn.GCNConv(4, 4), algorithm, features().float())


def test_a_layer_that_pyg_knows_is_still_copied_and_shown_as_before():
    layer, x = nn.GCNConv(4, 4).double(), features()
    assert isinstance(next(layer.modules()), pyg.MessagePassing) and "(lin)" in repr(layer)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(other(x, EDGES), layer(x, EDGES))


def test_the_layers_do_not_import_pyg_and_it_may_come_later():
    script = """
import sys
from sparsetir.torch import nn
layer = nn.SAGEConv(4, 4)
assert list(layer.parameters()) and "torch_geometric" not in sys.modules
from torch_geometric.utils import get_num_hops
assert get_num_hops(layer) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
