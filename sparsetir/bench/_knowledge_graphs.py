"""The graphs that the RGCN benchmark runs on: the user's files, or a generated one."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from sparsetir.bench._device import Device
from sparsetir.bench._matrices import named, power_law_graph
from sparsetir.bench._patterns import Edges
from sparsetir.io._arrays import ZIP_MAGIC, read_archive, take
from sparsetir.io._fault import FileFault
from sparsetir.io._files import head_of, read_file
from sparsetir.io._limits import MAX_DIMENSION
from sparsetir.io._structure import check_indices

_IDS = {"src": "num_nodes", "dst": "num_nodes", "rel": "num_rels"}
_COUNTS = ("num_nodes", "num_rels")


def benchmark_graphs(files: Sequence[str], device: Device) -> list[tuple[str, Edges]]:
    """Named graphs, with each edge's inverse under a relation of its own."""
    if not files:
        sizes = device.sized((60, 100, 3), (20_000, 100_000, 50), (200_000, 1_000_000, 50))
        return [("power-law", _with_inverses(_generated(*sizes)))]
    return [(name, _with_inverses(read_file(file, _read))) for name, file in named(files)]


def _with_inverses(edges: Edges) -> Edges:
    return Edges(
        np.concatenate([edges.src, edges.dst]),
        np.concatenate([edges.dst, edges.src]),
        np.concatenate([edges.rel, edges.rel + edges.num_rels]),
        edges.num_nodes,
        2 * edges.num_rels,
    )


def _generated(nodes: int, edges: int, relations: int) -> Edges:
    """A few relations hold most of the edges, as in real knowledge graphs."""
    ends = np.array(power_law_graph(nodes, edges).nonzero(), np.int64)
    src, dst = ends[:, ends[0] < ends[1]]
    shares = 1 / np.arange(1, relations + 1)
    rel = np.random.default_rng(0).choice(relations, len(src), p=shares / shares.sum())
    return Edges(src, dst, rel, nodes, relations)


def _read(name: str, stream: BinaryIO) -> Edges:
    if not head_of(stream).startswith(ZIP_MAGIC):
        raise FileFault("expected an .npz of src, dst, rel, num_nodes and num_rels")
    arrays = read_archive(stream, lambda names: [*_IDS, *_COUNTS])
    ids = {key: take(arrays, key, "iu", ndim=1) for key in _IDS}
    counts = {key: int(take(arrays, key, "iu", ndim=0)) for key in _COUNTS}
    for key, count in counts.items():
        if not 0 < count <= MAX_DIMENSION:
            raise FileFault(f"{key} is {count:,}; expected 1 to {MAX_DIMENSION:,}")
    for key, array in ids.items():
        if len(array) != len(ids["src"]):
            raise FileFault(f"src has {len(ids['src'])} items, but {key} has {len(array)}")
        check_indices(key, array, counts[_IDS[key]])
    if not len(ids["src"]):
        raise FileFault("the graph has no edges, so there is nothing to measure")
    src, dst, rel = (array.astype(np.int64) for array in ids.values())
    return Edges(src, dst, rel, counts["num_nodes"], counts["num_rels"])
