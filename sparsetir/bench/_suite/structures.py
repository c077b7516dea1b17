"""The generated inputs. Both machines make them, so they must not vary with NumPy's version."""

import functools
import zlib
from collections.abc import Callable

import numpy as np
from numpy.random import RandomState

from sparsetir.bench._patterns import Compressed

Structure = dict[str, np.ndarray]


@functools.lru_cache(maxsize=4)
def generate(name: str, is_large: bool) -> Structure:
    make, small, large = _KINDS[name]
    return make(RandomState(0), *(large if is_large else small))


def matrix_of(given: Structure) -> Compressed:
    size = int(given["size"])
    indptr = np.searchsorted(given["rows"], np.arange(size + 1)).astype(np.int32)
    return Compressed(given["values"], given["cols"].astype(np.int32), indptr, (size, size))


def checksum(structure: Structure) -> int:
    total = 0
    for name in sorted(structure):
        total = zlib.crc32(structure[name].tobytes(), total)
    return total


def _matrix(rng: RandomState, size: int, rows: np.ndarray, cols: np.ndarray) -> Structure:
    """Its entries are sorted. Its few values are exact in every type, and compress well."""
    keys = np.unique(rows.astype(np.int64) * size + cols)
    values = np.array([-1, 0.5, 2], np.float32)[rng.randint(3, size=keys.size)]
    return {"size": np.array(size), "rows": keys // size, "cols": keys % size, "values": values}


def _skewed(rng: RandomState, size: int, count: int) -> np.ndarray:
    """A power law, with the hubs in no order."""
    draws = rng.random_sample(count)
    return rng.permutation(size)[(draws * draws * size).astype(np.int64)]


def _graph(rng: RandomState, nodes: int, edges: int) -> Structure:
    """The last node is a hub, to and from, and some nodes have no edge."""
    spokes = rng.permutation(nodes - 4)[: min(nodes * 3 // 4, 4096)]
    ends, hub = [_skewed(rng, nodes - 4, edges) for _ in range(2)], np.full(spokes.size, nodes - 1)
    return _matrix(rng, nodes, np.r_[ends[0], hub, spokes], np.r_[ends[1], spokes, hub])


def _blocks(rng: RandomState, size: int, count: int) -> Structure:
    side, block = size // 32, np.arange(32 * 32)
    chosen = rng.permutation(side * side)[:count, None]
    rows, cols = chosen // side * 32 + block // 32, chosen % side * 32 + block % 32
    return _matrix(rng, size, rows.reshape(-1), cols.reshape(-1))


def _pruned(rng: RandomState, size: int) -> Structure:
    return _matrix(rng, size, *np.nonzero(rng.random_sample((size, size)) < 0.1))


def _window(rng: RandomState, tokens: int, reach: int) -> Structure:
    rows = np.arange(tokens).repeat(2 * reach + 1)
    cols = rows + np.tile(np.arange(-reach, reach + 1), tokens)
    return _matrix(rng, tokens, rows, cols.clip(0, tokens - 1))


def _relations(rng: RandomState, nodes: int, edges: int, relations: int) -> Structure:
    dst = np.sort(_skewed(rng, nodes, edges))
    src, rel = rng.randint(nodes, size=edges), _skewed(rng, relations, edges)
    return {"sizes": np.array([nodes, relations]), "src": src, "dst": dst, "rel": rel}


def _cloud(rng: RandomState, side: int) -> Structure:
    """A sloping surface with holes, in one sample."""
    x, y = np.nonzero(rng.random_sample((side, side)) < 0.8)
    coords = np.stack([np.zeros_like(x), x, y, (x // 3 + y // 5) % 8], axis=1)
    return {"shape": np.array([side, side, 8]), "coords": coords}


def _sequences(rng: RandomState, count: int, longest: int) -> Structure:
    return {"indptr": np.r_[0, rng.randint(longest, size=count), 0, longest].cumsum()}


# The generator, and its sizes for a small and for a large job.
_KINDS: dict[str, tuple[Callable[..., Structure], tuple[int, ...], tuple[int, ...]]] = {
    "graph": (_graph, (131, 300), (98_304, 1_500_000)),
    # A backward pass stores several more copies of its structure.
    "subgraph": (_graph, (131, 300), (32_768, 500_000)),
    "blocks": (_blocks, (96, 2), (8192, 2000)),
    "pruned": (_pruned, (50,), (3072,)),
    "window": (_window, (45, 6), (8192, 128)),
    "relations": (_relations, (37, 150, 3), (50_000, 400_000, 16)),
    "cloud": (_cloud, (7,), (384,)),
    "sequences": (_sequences, (3, 9), (32, 2048)),
}
