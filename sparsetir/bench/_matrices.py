"""The sparse matrices that benchmarks run on: the user's files, or a generated graph."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._device import Device
from sparsetir.errors import InputError
from sparsetir.io import load_matrix


def benchmark_matrices(
    files: Sequence[str], device: Device
) -> list[tuple[str, scipy.sparse.csr_array]]:
    """Named float32 matrices. All are loaded now, so that a bad file fails before any timing."""
    if not files:
        nodes, edges = (500, 2_000) if device.is_simulated else (20_000, 200_000)
        return [("power-law", power_law_graph(nodes, edges))]
    return [(name, _load(file)) for name, file in named(files)]


def named(files: Sequence[str]) -> list[tuple[str, str]]:
    """Each file after its label: its base name, unless another file shares that."""
    names = [os.path.basename(file) for file in files]
    return [
        (name if names.count(name) == 1 else file, file)
        for name, file in zip(names, files, strict=True)
    ]


def index_types(largest: int) -> list[type]:
    """The types in which torch can be given indices. Which is faster varies."""
    return [np.int32, np.int64] if largest < 2**31 else [np.int64]


def torch_csr(matrix: scipy.sparse.csr_array, index_type: type, device: Device) -> Any:
    arrays = matrix.indptr.astype(index_type), matrix.indices.astype(index_type), matrix.data
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return device.torch.sparse_csr_tensor(
            *map(device.put, arrays), matrix.shape, check_invariants=True
        )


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


def _load(file: str) -> scipy.sparse.csr_array:
    matrix = load_matrix(file).astype(np.float64)
    matrix.sum_duplicates()  # torch's CSR must be sorted and free of repeats.
    if matrix.nnz == 0:
        raise InputError(f"{file}: the matrix has no entries, so there is nothing to measure")
    # Dense operands lie within [-1, 1], so this also keeps every result finite.
    if not abs(matrix).sum(axis=1).max() < float(np.finfo(np.float32).max):
        raise InputError(f"{file}: the matrix holds NaN, Inf or values too large for float32")
    return matrix.astype(np.float32)
