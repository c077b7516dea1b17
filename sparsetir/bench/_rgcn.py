"""The RGCN benchmark, beside planned torch and PyG."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsetir.bench._case import Call, Case
from sparsetir.bench._device import Device
from sparsetir.bench._edges import Edges, planned_torch, reference, work
from sparsetir.bench._knowledge_graphs import benchmark_graphs
from sparsetir.bench._setup import planned


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Case]:
    graphs = benchmark_graphs(files, device)
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import RGCN

    for name, edges in graphs:
        nodes, relations = edges.num_nodes, edges.num_rels
        sizes = {"nodes": nodes, "relations": relations, "edges": len(edges.src)}
        for feat in feats:
            x, weights = device.random((nodes, feat), (relations, feat, feat))
            make = partial(RGCN, edges.src, edges.dst, edges.rel, nodes, relations, feat, feat)
            plan, setup = planned(make, [x, weights], device)
            case = Case(
                labels={"graph": name, **sizes, "feat": feat},
                reference=reference(edges, x, weights),
                ours=partial(plan, x, weights),
                peers=planned_torch(edges, x, weights, device),
                notes=["The counts include the inverse edges and their relations."],
                work=work(edges, feat, device),
                setup=setup,
            )
            if device.can_run("torch_geometric"):
                case.add_peer("PyG", partial(_pyg, edges, x, weights, device))
            yield case


def _pyg(edges: Edges, x: Any, weights: Any, device: Device) -> list[Call]:
    relations, c_in, c_out = weights.shape
    layer = importlib.import_module("torch_geometric.nn").RGCNConv(
        c_in, c_out, relations, aggr="add", root_weight=False, bias=False, is_sorted=True
    )
    layer.weight = device.torch.nn.Parameter(weights, requires_grad=False)
    order = np.lexsort((edges.dst, edges.rel))
    ends = device.put(np.stack([edges.src[order], edges.dst[order]]))
    return [partial(layer, x, ends, device.put(edges.rel[order]))]
