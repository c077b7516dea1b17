"""The SpMM benchmark: `A @ X` beside SciPy, torch's sparse and dense products, `embedding_bag`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import matmul
from typing import Any

import ml_dtypes
import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Case, Work
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._exact import compressed, dtype_of, product, widened
from sparsetir.bench._matrices import (
    benchmark_matrices,
    csr_index_bytes,
    index_types,
    torch_csr,
    used_columns,
)
from sparsetir.bench._setup import planned
from sparsetir.errors import InputError

_BLOCK_SIDES = 64, 32, 16
_LEAST_BLOCK_FILL = 0.9
# Below this density, or above this size, the dense product is no rival.
_LEAST_DENSITY, _MOST_DENSE_VALUES = 0.01, 1 << 28


def cases(
    files: Sequence[str],
    feats: Sequence[int],
    device: Device,
    format: str = "auto",
    generate: str = "power-law",
) -> Iterator[Case]:
    matrices = [
        (name, _rounded(name, matrix, device.dtype))
        for name, matrix in benchmark_matrices(files, device, generate)
    ]
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import SpMM
    from sparsetir.ops._storage import TILED

    for name, matrix in matrices:
        (rows, cols), blocks = matrix.shape, _as_blocks(matrix)
        # Ours is told of the blocks as torch is, unless their gaps would become entries.
        given = blocks if blocks is not None and blocks.nnz == matrix.nnz else matrix
        for feat in feats:
            (dense,) = device.random((cols, feat))
            plan, setup = planned(partial(SpMM, given, feat, format=format), [dense], device)
            values = matrix.nnz + (used_columns(matrix) + rows) * feat
            indices = 0 if plan.format in TILED else csr_index_bytes(matrix)
            case = Case(
                labels={"matrix": name, "rows": rows, "nnz": matrix.nnz, "feat": feat},
                reference=reference(matrix, dense),
                ours=partial(plan, dense),
                peers={},
                format=plan.format,
                work=Work(values * device.itemsize + indices, 2 * matrix.nnz * feat),
                setup=setup,
            )
            if not device.is_simulated:
                add_peers(case, matrix, blocks, dense, device)
            yield case


def reference(matrix: scipy.sparse.csr_array, dense: Any) -> Reference:
    exact, row_lengths = widened(dense), np.diff(matrix.indptr)[:, None]
    values, magnitudes = product(matrix, exact), product(abs(matrix), abs(exact))
    return Reference.of_sums(values, magnitudes, row_lengths, dtype_of(dense))


def add_peers(
    case: Case,
    matrix: scipy.sparse.csr_array,
    blocks: scipy.sparse.bsr_array | None,
    dense: Any,
    device: Device,
) -> None:
    if not device.is_gpu and device.dtype == "float32":
        case.add_peer("scipy", lambda: [partial(matmul, matrix, device.to_numpy(dense))])
        case.notes.append("SciPy uses one thread.")
    if device.torch is None:
        return
    forms = [torch_csr(matrix, index_type, device) for index_type in index_types(matrix.nnz)]
    name = "cuSPARSE" if device.is_gpu else "torch.sparse"
    case.add_peer(name, partial(_csr_products, forms, dense, device))
    if device.is_gpu:
        case.notes.append("cuSPARSE is called through torch, on a CSR tensor.")
    else:
        case.add_peer("embedding_bag", partial(_bags, forms, dense, device))
    if blocks is not None:
        case.add_peer("torch-bsr", partial(_bsr_products, blocks, dense, device))
    if math.prod(matrix.shape) <= min(matrix.nnz / _LEAST_DENSITY, _MOST_DENSE_VALUES):
        case.add_peer("dense", lambda: [partial(matmul, device.operand(matrix.toarray()), dense)])


def _rounded(name: str, matrix: scipy.sparse.csr_array, dtype: str) -> scipy.sparse.csr_array:
    """With values that `dtype` holds exactly, so that all contenders multiply the same matrix."""
    if dtype == "float32":
        return matrix
    if not abs(matrix).sum(axis=1).max() < float(ml_dtypes.finfo(dtype).max):
        raise InputError(f"{name}: the matrix holds values too large for {dtype}")
    values = matrix.data.astype(dtype).astype(np.float32)
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _as_blocks(matrix: scipy.sparse.csr_array) -> scipy.sparse.bsr_array | None:
    """The matrix in the largest square blocks that it nearly fills, if there are any."""
    for side in _BLOCK_SIDES:
        if matrix.shape[0] % side or matrix.shape[1] % side:
            continue
        rows, cols = matrix.tocoo().coords
        ones = np.ones(matrix.nnz, bool)
        count = scipy.sparse.csr_array((ones, (rows // side, cols // side))).nnz
        if matrix.nnz >= _LEAST_BLOCK_FILL * count * side**2:
            return matrix.tobsr((side, side)).sorted_indices()
    return None


def _csr_products(forms: Sequence[Any], dense: Any, device: Device) -> list[Call]:
    torch = device.torch

    def without_zeroing(sparse: Any) -> Any:
        out = dense.new_empty((sparse.shape[0], dense.shape[1]))
        return torch.addmm(out, sparse, dense, beta=0, out=out)

    def with_own_kernel(sparse: Any) -> Any:
        """Naming the reduction selects torch's own kernel, which is often faster than MKL's."""
        return torch.sparse.mm(sparse, dense, "sum")

    other = without_zeroing if device.is_gpu else with_own_kernel
    return [call for x in forms for call in (partial(torch.mm, x, dense), partial(other, x))]


def _bags(forms: Sequence[Any], dense: Any, device: Device) -> list[Call]:
    bag = partial(device.torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    return [
        partial(bag, x.col_indices(), dense, x.crow_indices(), per_sample_weights=x.values())
        for x in forms
    ]


def _bsr_products(blocks: scipy.sparse.bsr_array, dense: Any, device: Device) -> list[Call]:
    values, calls = device.operand(blocks.data), list[Call]()
    for index_type in index_types(blocks.nnz):
        indices = [device.put(x.astype(index_type)) for x in (blocks.indptr, blocks.indices)]
        calls.append(partial(matmul, compressed("bsr", [*indices, values], blocks.shape), dense))
    return calls
