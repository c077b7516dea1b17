"""The RGCN benchmark, beside planned torch and PyG."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsetir.bench._case import Call, Case, Entry
from sparsetir.bench._device import Device
from sparsetir.bench._edges import reference, work
from sparsetir.bench._knowledge_graphs import benchmark_graphs
from sparsetir.bench._patterns import Edges
from sparsetir.bench._peers.planned import edge_peers
from sparsetir.bench._setup import planned

# FastRGCNConv copies a matrix for each edge.
_MOST_GATHERED_WEIGHTS = 1 << 28


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Entry]:
    for name, edges in benchmark_graphs(files, device):
        sizes = {"nodes": edges.num_nodes, "relations": edges.num_rels, "edges": len(edges.src)}
        for feat in feats:
            yield Entry({"graph": name, **sizes, "feat": feat}, partial(_case, edges, feat, device))


def _case(edges: Edges, feat: int, device: Device) -> Case:
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import RGCN

    nodes, relations = edges.num_nodes, edges.num_rels
    x, weights = device.random((nodes, feat), (relations, feat, feat))
    make = partial(RGCN, edges.src, edges.dst, edges.rel, nodes, relations, feat, feat)
    plan, setup = planned(make, [x, weights], device)
    case = Case(
        reference(edges, x, weights),
        partial(plan, x, weights),
        notes=["The counts include the inverse edges and their relations."],
        work=work(edges, feat, device),
        setup=setup,
    )
    if device.torch is not None:
        case.add_peers(edge_peers(edges, x, weights, device))
    if device.can_run("torch_geometric"):
        case.add_peer("PyG", partial(_pyg, edges, x, weights, device))
    return case


def _pyg(edges: Edges, x: Any, weights: Any, device: Device) -> list[Call]:
    (relations, c_in, c_out), nn = weights.shape, importlib.import_module("torch_geometric.nn")
    order = np.lexsort((edges.dst, edges.rel))
    ends = device.put(np.stack([edges.src[order], edges.dst[order]]))
    calls: list[Call] = []
    fits = len(order) * c_in * c_out <= _MOST_GATHERED_WEIGHTS
    for kind in [nn.RGCNConv, nn.FastRGCNConv] if fits else [nn.RGCNConv]:
        layer = kind(
            c_in, c_out, relations, aggr="add", root_weight=False, bias=False, is_sorted=True
        )
        layer.weight = device.torch.nn.Parameter(weights, requires_grad=False)
        calls.append(partial(layer, x, ends, device.put(edges.rel[order])))
    return calls
