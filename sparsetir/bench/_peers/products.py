"""torch's SpMM and SDDMM, which on a GPU are cuSPARSE's."""

import importlib
import math
from functools import partial
from operator import matmul
from typing import Any

import numpy as np

from sparsetir.bench._case import Call
from sparsetir.bench._device import Device
from sparsetir.bench._exact import compressed
from sparsetir.bench._patterns import Compressed, Matrix, spread
from sparsetir.bench._peers import Peers

# Below this density, or above this size, the dense product is no rival.
_LEAST_DENSITY, _MOST_DENSE_VALUES = 0.01, 1 << 28


def index_types(largest: int) -> list[type]:
    """The types in which torch can be given indices. Which is faster varies."""
    return [np.int32, np.int64] if largest < 2**31 else [np.int64]


def torch_matrix(matrix: Matrix, index_type: type, device: Device) -> Any:
    indices = [device.put(array.astype(index_type)) for array in (matrix.indptr, matrix.indices)]
    layout = "csr" if matrix.data.ndim == 1 else "bsr"
    return compressed(layout, [*indices, device.operand(matrix.data)], matrix.shape)


def _forms(matrix: Matrix, device: Device) -> list[Any]:
    types = index_types(max(matrix.data.size, *matrix.shape))
    return [torch_matrix(matrix, index_type, device) for index_type in types]


def spmm_peers(matrix: Matrix, blocks: Compressed | None, dense: Any, device: Device) -> Peers:
    forms, name = _forms(matrix, device), "cuSPARSE" if device.is_gpu else "torch.sparse"
    weightings = [True, False] if (matrix.data == 1).all() else [True]
    peers: Peers = {
        name: lambda: [call for x in forms for call in csr_products(x, dense, device)],
        "embedding_bag": lambda: [
            bag_product(x, dense, device, way) for x in forms for way in weightings
        ],
    }
    if blocks is not None:
        peers["torch-bsr"] = partial(_bsr_products, blocks, dense, device)
    if math.prod(matrix.shape) <= min(matrix.data.size / _LEAST_DENSITY, _MOST_DENSE_VALUES):
        peers["dense"] = lambda: [
            partial(matmul, device.operand(spread(matrix, matrix.data)), dense)
        ]
    return peers


def csr_products(sparse: Any, dense: Any, device: Device) -> list[Call]:
    torch = device.torch

    def without_zeroing() -> Any:
        out = dense.new_empty((sparse.shape[0], dense.shape[1]))
        return torch.addmm(out, sparse, dense, beta=0, out=out)

    # Naming the reduction selects torch's own CPU kernel, which is often faster than MKL's.
    own_kernel = [] if device.is_gpu else [partial(torch.sparse.mm, sparse, dense, "sum")]
    return [partial(torch.mm, sparse, dense), without_zeroing, *own_kernel]


def bag_product(sparse: Any, dense: Any, device: Device, is_weighted: bool) -> Call:
    return partial(
        device.torch.nn.functional.embedding_bag,
        *(sparse.col_indices(), dense, sparse.crow_indices()),
        mode="sum",
        per_sample_weights=sparse.values() if is_weighted else None,
        include_last_offset=True,
    )


def _bsr_products(blocks: Compressed, dense: Any, device: Device) -> list[Call]:
    def by_triton(sparse: Any) -> Any:
        return importlib.import_module("torch.sparse._triton_ops").bsr_dense_mm(sparse, dense)

    forms = _forms(blocks, device)
    calls: list[Call] = [partial(matmul, x, dense) for x in forms]
    return calls + [partial(by_triton, x) for x in forms if device.is_gpu]


def sddmm_peers(matrix: Matrix, x: Any, y: Any, device: Device) -> Peers:
    # A transposed view keeps each dot product contiguous, which is torch's fast layout.
    columns = y.T

    def sampled(pattern: Any) -> Any:
        """A new result would come with a copy of the indices."""
        return device.torch.sparse.sampled_addmm(pattern, x, columns, beta=0, out=pattern).values()

    name = "cuSPARSE" if device.is_gpu else "sampled_addmm"
    return {name: lambda: [partial(sampled, pattern) for pattern in _forms(matrix, device)]}
