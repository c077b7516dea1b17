"""The SpMM benchmark: `A @ X` beside SciPy, `torch.sparse` and `embedding_bag`."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import matmul
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Case
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._matrices import benchmark_matrices, index_types, torch_csr


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Case]:
    matrices = benchmark_matrices(files, device)
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import SpMM

    for name, matrix in matrices:
        rows, cols = matrix.shape
        for feat in feats:
            (dense,) = device.random((cols, feat))
            yield Case(
                labels={"matrix": name, "rows": rows, "nnz": matrix.nnz, "feat": feat},
                reference=reference(matrix, device.to_numpy(dense)),
                ours=partial(SpMM(matrix, feat, target=device.target), dense),
                peers=peers(matrix, dense, device),
                notes=["SciPy uses one thread."] if device.target == "cpu" else [],
            )


def reference(matrix: scipy.sparse.csr_array, dense: np.ndarray) -> Reference:
    matrix, dense = matrix.astype(np.float64), dense.astype(np.float64)
    row_lengths = np.diff(matrix.indptr)[:, None]
    return Reference.of_sums(matrix @ dense, abs(matrix) @ abs(dense), row_lengths)


def peers(matrix: scipy.sparse.csr_array, dense: Any, device: Device) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = {}
    if not device.is_gpu:
        calls["scipy"] = [partial(matmul, matrix, device.to_numpy(dense))]
    if device.torch is not None:
        for index_type in index_types(matrix.nnz):
            for name, call in _torch_calls(matrix, index_type, dense, device):
                calls.setdefault(name, []).append(call)
    return calls


def _torch_calls(
    matrix: scipy.sparse.csr_array, index_type: type, dense: Any, device: Device
) -> Iterator[tuple[str, Call]]:
    torch = device.torch
    sparse = torch_csr(matrix, index_type, device)
    indptr, indices, values = sparse.crow_indices(), sparse.col_indices(), sparse.values()
    yield "torch.sparse", partial(torch.mm, sparse, dense)
    if device.is_gpu:
        return
    # Naming the reduction selects torch's own kernel, which is often faster than MKL's.
    yield "torch.sparse", partial(torch.sparse.mm, sparse, dense, "sum")
    bag = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    yield "embedding_bag", partial(bag, indices, dense, indptr, per_sample_weights=values)
