"""`Y[dst] += X[src] @ W[rel]`, which is both RGCN and convolution: reference, work and peer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Work
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._exact import beside, dtype_of, product, widened, zeros
from sparsetir.bench._matrices import index_types


@dataclass(frozen=True)
class Edges:
    """The arrays are int64."""

    src: np.ndarray
    dst: np.ndarray
    rel: np.ndarray
    num_nodes: int
    num_rels: int


def reference(edges: Edges, x: Any, weights: Any) -> Reference:
    """`weights` is `[num_rels, c_in, c_out]`."""
    dtype, x, weights = dtype_of(x), widened(x), widened(weights)
    x_magnitudes = abs(x)
    values, magnitudes = zeros((2, edges.num_nodes, weights.shape[2]), x)
    for relation in np.unique(edges.rel).tolist():
        chosen = edges.rel == relation
        targets, rows = np.unique(edges.dst[chosen], return_inverse=True)
        adjacency = scipy.sparse.csr_array(
            (np.ones(len(rows)), (rows, edges.src[chosen])), shape=(len(targets), len(x))
        )
        targets = beside(targets, x)
        values[targets] += product(adjacency, x) @ weights[relation]
        magnitudes[targets] += product(adjacency, x_magnitudes) @ abs(weights[relation])
    terms = np.bincount(edges.dst, minlength=edges.num_nodes)[:, None] * x.shape[1]
    return Reference.of_sums(values, magnitudes, terms, dtype, rounds_terms=True)


def work(edges: Edges, feat: int, device: Device) -> Work:
    """Edges of one relation that share an end can share a product, so they count as one."""
    ends = (np.sort(edges.rel * edges.num_nodes + end) for end in (edges.src, edges.dst))
    products = min(1 + int(np.count_nonzero(np.diff(keys))) for keys in ends)
    sources, relations = (int(np.count_nonzero(np.bincount(x))) for x in (edges.src, edges.rel))
    values = (sources + edges.num_nodes) * feat + relations * feat**2
    return Work(values * device.itemsize + 4 * len(edges.src), 2 * products * feat**2)


def planned_torch(edges: Edges, x: Any, weights: Any, device: Device) -> dict[str, list[Call]]:
    """One gather of the distinct (relation, source) rows, an `mm` a relation, one `embedding_bag`.

    All indices, and each relation's contiguous weights, are prepared beforehand.
    """
    torch = device.torch
    if torch is None:
        return {}
    keys, row_of_edge = np.unique(edges.rel * edges.num_nodes + edges.src, return_inverse=True)
    relations, counts = np.unique(keys // edges.num_nodes, return_counts=True)
    matrices, sizes = [weights[r].contiguous() for r in relations.tolist()], counts.tolist()
    order = np.lexsort((row_of_edge, edges.dst))
    starts = np.searchsorted(edges.dst[order], np.arange(edges.num_nodes + 1))

    def run(sources: Any, rows: Any, offsets: Any) -> Any:
        gathered = x.index_select(0, sources).split(sizes)
        products = x.new_empty((len(keys), weights.shape[2]))
        for block, matrix, out in zip(gathered, matrices, products.split(sizes), strict=True):
            torch.mm(block, matrix, out=out)
        return torch.nn.functional.embedding_bag(
            rows, products, offsets, mode="sum", include_last_offset=True
        )

    indices = keys % edges.num_nodes, row_of_edge[order], starts
    return {
        "planned-torch": [
            partial(run, *(device.put(array.astype(index_type)) for array in indices))
            for index_type in index_types(max(len(order), edges.num_nodes))
        ]
    }
