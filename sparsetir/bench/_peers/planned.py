"""RGCN and convolution in torch, with all indices, weights and temporaries prepared."""

from functools import partial
from typing import Any

import numpy as np

from sparsetir.bench._case import Call
from sparsetir.bench._device import Device
from sparsetir.bench._patterns import Compressed, Edges
from sparsetir.bench._peers import Peers
from sparsetir.bench._peers.products import bag_product, csr_products, index_types, torch_matrix

_TILE_ROWS = 128


def edge_peers(edges: Edges, x: Any, weights: Any, device: Device) -> Peers:
    """`weights` is `[num_rels, c_in, c_out]`."""

    def forms() -> list[Call]:
        types = index_types(len(edges.src) + edges.num_nodes + edges.num_rels * _TILE_ROWS)
        tiles = 1, _TILE_ROWS
        calls = [y for tile in tiles for y in _planned(edges, x, weights, device, tile, types)]
        return calls + [_graphed(call, device.torch) for call in calls if device.is_gpu]

    return {"planned-torch": forms}


def _planned(
    edges: Edges, x: Any, weights: Any, device: Device, tile: int, types: list[type]
) -> list[Call]:
    """Gathers the distinct (relation, source) rows, multiplies them, and sums the products.

    With a `tile` of 1 there is an `mm` for each relation. Otherwise each relation is padded to
    whole tiles, and there is one `bmm`.
    """
    torch = device.torch
    keys, key_of_edge = np.unique(edges.rel * edges.num_nodes + edges.src, return_inverse=True)
    relations, counts = np.unique(keys // edges.num_nodes, return_counts=True)
    padding = -counts % tile
    places, sizes = (
        np.arange(len(keys)) + (padding.cumsum() - padding).repeat(counts),
        counts + padding,
    )
    sources = np.zeros(sizes.sum(), np.int64)
    sources[places] = keys % edges.num_nodes
    pairs, repeats = np.unique(edges.dst * len(sources) + places[key_of_edge], return_counts=True)
    starts = np.searchsorted(pairs // len(sources), np.arange(edges.num_nodes + 1))
    sums = Compressed(repeats, pairs % len(sources), starts, (edges.num_nodes, len(sources)))

    gathered, products = (x.new_empty((len(sources), width)) for width in weights.shape[1:])
    matrices = weights[device.put(relations.repeat(sizes // tile) if tile > 1 else relations)]
    if tile > 1:
        blocks, outs = ([y.view(-1, tile, y.shape[1])] for y in (gathered, products))
        multiply, factors = torch.bmm, [matrices.contiguous()]
    else:
        blocks, outs = (y.split(sizes.tolist()) for y in (gathered, products))
        multiply, factors = torch.mm, matrices.contiguous().unbind()

    def run(sources: Any, add_up: Call) -> Any:
        torch.index_select(x, 0, sources, out=gathered)
        for block, factor, out in zip(blocks, factors, outs, strict=True):
            multiply(block, factor, out=out)
        return add_up()

    calls: list[Call] = []
    for kind in types:
        sparse, taken = torch_matrix(sums, kind, device), device.put(sources.astype(kind))
        ways = [bag_product(sparse, products, device, is_weighted=repeats.max() > 1)]
        ways += csr_products(sparse, products, device) if kind is types[0] else []
        calls += [partial(run, taken, way) for way in ways]
    return calls


def _graphed(call: Call, torch: Any) -> Call:
    """The call as a CUDA graph, which the first use captures."""
    graph, results = torch.cuda.CUDAGraph(), list[Any]()

    def replay() -> Any:
        if not results:
            call()  # cuBLAS cannot start up during a capture.
            with torch.cuda.graph(graph):
                results.append(call())
        graph.replay()
        return results[0]

    return replay
