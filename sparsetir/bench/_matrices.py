"""The sparse matrices that benchmarks run on: the user's files, or a generated one."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._device import Device
from sparsetir.errors import InputError
from sparsetir.io import load_matrix

_BLOCK_SIDE = 32
# The share of a generated weight matrix that is stored.
_DENSITY = 0.1


def benchmark_matrices(
    files: Sequence[str], device: Device, generate: str = "power-law", **reading: Any
) -> list[tuple[str, scipy.sparse.csr_array]]:
    """Named float32 matrices. All are loaded now, so that a bad file fails before any timing."""
    if files:
        return [(name, _load(file, **reading)) for name, file in named(files)]
    if generate == "blocks":
        return [(generate, block_sparse(device.sized(256, 4096, 8192)))]
    if generate == "pruned":
        return [(generate, pruned_weights(device.sized(128, 2048, 8192)))]
    sizes = device.sized((500, 2_000), (20_000, 200_000), (250_000, 2_500_000))
    return [(generate, power_law_graph(*sizes))]


def named(files: Sequence[str]) -> list[tuple[str, str]]:
    """Each file after its label: its base name, unless another file shares that."""
    names = [os.path.basename(file) for file in files]
    return [
        (name if names.count(name) == 1 else file, file)
        for name, file in zip(names, files, strict=True)
    ]


def csr_index_bytes(matrix: scipy.sparse.csr_array) -> int:
    return 4 * (matrix.nnz + matrix.shape[0] + 1)


def used_rows(matrix: scipy.sparse.csr_array) -> int:
    return int(np.count_nonzero(np.diff(matrix.indptr)))


def used_columns(matrix: scipy.sparse.csr_array) -> int:
    return int(np.count_nonzero(np.bincount(matrix.indices)))


def power_law_graph(nodes: int, edges: int) -> scipy.sparse.csr_array:
    """A weighted, undirected Chung-Lu graph, the same on every run.

    The share of nodes with degree d falls as d^-2.5, as it does in many social graphs.
    """
    generator = np.random.default_rng(0)
    # Shuffled because hubs in the first rows would be unrealistically kind to the cache.
    popularity = generator.permutation(np.arange(1, nodes + 1) ** (-2 / 3))
    ends = generator.choice(nodes, (2, edges), p=popularity / popularity.sum()).astype(np.int32)
    weights = generator.uniform(0.5, 1.5, edges).astype(np.float32)
    directed = scipy.sparse.csr_array((weights, tuple(ends)), shape=(nodes, nodes))
    return directed + directed.T


def block_sparse(side: int) -> scipy.sparse.csr_array:
    """A square matrix of full blocks at random places."""
    generator = np.random.default_rng(0)
    places = scipy.sparse.csr_array(generator.random((side // _BLOCK_SIDE,) * 2) < _DENSITY)
    blocks = generator.standard_normal((places.nnz, _BLOCK_SIDE, _BLOCK_SIDE), np.float32)
    return scipy.sparse.bsr_array((blocks, places.indices, places.indptr), (side, side)).tocsr()


def pruned_weights(side: int) -> scipy.sparse.csr_array:
    """A square layer that keeps its largest weights. Its rows and columns differ in scale."""
    generator = np.random.default_rng(0)
    weights = generator.standard_normal((side, side), np.float32)
    for shape in (side, 1), (1, side):
        weights *= generator.lognormal(0, 0.25, shape).astype(np.float32)
    # Some rows are enough to find the threshold.
    weights *= abs(weights) > np.quantile(abs(weights[:512]), 1 - _DENSITY)
    return scipy.sparse.csr_array(weights)


def _load(file: str, **reading: Any) -> scipy.sparse.csr_array:
    matrix = load_matrix(file, **reading).astype(np.float64)
    matrix.sum_duplicates()  # torch's CSR must be sorted and free of repeats.
    if matrix.nnz == 0:
        raise InputError(f"{file}: the matrix has no entries, so there is nothing to measure")
    # Dense operands lie within [-1, 1], so this also keeps every result finite.
    if not abs(matrix).sum(axis=1).max() < float(np.finfo(np.float32).max):
        raise InputError(f"{file}: the matrix holds NaN, Inf or values too large for float32")
    return matrix.astype(np.float32)
