"""The SDDMM benchmark, beside `torch.sparse.sampled_addmm`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Case
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._matrices import benchmark_matrices, index_types, torch_csr

_CHUNK_VALUES = 1 << 18


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Case]:
    matrices = benchmark_matrices(files, device)
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import SDDMM

    for name, matrix in matrices:
        rows, cols = matrix.shape
        for feat in feats:
            x, y = device.random((rows, feat), (cols, feat))
            yield Case(
                labels={"matrix": name, "rows": rows, "nnz": matrix.nnz, "feat": feat},
                reference=reference(matrix, device.to_numpy(x), device.to_numpy(y)),
                ours=partial(SDDMM(matrix, feat, target=device.target), x, y),
                peers=peers(matrix, x, y, device),
            )


def reference(matrix: scipy.sparse.csr_array, x: np.ndarray, y: np.ndarray) -> Reference:
    rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
    values, magnitudes = np.empty((2, matrix.nnz))
    step = max(_CHUNK_VALUES // x.shape[1], 1)
    for start in range(0, matrix.nnz, step):
        chunk = slice(start, start + step)
        products = np.multiply(x[rows[chunk]], y[matrix.indices[chunk]], dtype=np.float64)
        values[chunk], magnitudes[chunk] = products.sum(axis=1), abs(products).sum(axis=1)
    return Reference.of_sums(values, magnitudes, np.array(x.shape[1]))


def peers(matrix: scipy.sparse.csr_array, x: Any, y: Any, device: Device) -> dict[str, list[Call]]:
    if device.torch is None:
        return {}
    # A transposed view keeps each dot product contiguous, which is torch's fast layout.
    columns = y.T

    def sampled(pattern: Any) -> Any:
        return device.torch.sparse.sampled_addmm(pattern, x, columns, beta=0).values()

    patterns = (torch_csr(matrix, index_type, device) for index_type in index_types(matrix.nnz))
    return {"sampled_addmm": [partial(sampled, pattern) for pattern in patterns]}
