"""The SDDMM benchmark, beside `torch.sparse.sampled_addmm`, which on a GPU is cuSPARSE."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Case, Work
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._exact import beside, dtype_of, widened, zeros
from sparsetir.bench._matrices import (
    benchmark_matrices,
    csr_index_bytes,
    index_types,
    torch_csr,
    used_columns,
    used_rows,
)
from sparsetir.bench._setup import planned

_CHUNK_VALUES = 1 << 22


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Case]:
    matrices = benchmark_matrices(files, device)
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import SDDMM

    for name, matrix in matrices:
        rows, cols = matrix.shape
        for feat in feats:
            x, y = device.random((rows, feat), (cols, feat))
            plan, setup = planned(partial(SDDMM, matrix, feat), [x, y], device)
            values = matrix.nnz + (used_rows(matrix) + used_columns(matrix)) * feat
            case = Case(
                labels={"matrix": name, "rows": rows, "nnz": matrix.nnz, "feat": feat},
                reference=reference(matrix, x, y),
                ours=partial(plan, x, y),
                peers={},
                format=plan.format,
                work=Work(
                    values * device.itemsize + csr_index_bytes(matrix), 2 * matrix.nnz * feat
                ),
                setup=setup,
            )
            if device.torch is not None:
                peer = "cuSPARSE" if device.is_gpu else "sampled_addmm"
                case.add_peer(peer, partial(_sampled, matrix, x, y, device))
            if device.is_gpu:
                case.notes.append("cuSPARSE is called through torch.sparse.sampled_addmm.")
            yield case


def reference(matrix: scipy.sparse.csr_array, x: Any, y: Any) -> Reference:
    rows = beside(np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr)), x)
    cols = beside(matrix.indices.astype(np.int64), x)
    values, magnitudes = zeros((2, matrix.nnz), x)
    step = max(_CHUNK_VALUES // x.shape[1], 1)
    for start in range(0, matrix.nnz, step):
        chunk = slice(start, start + step)
        products = widened(x[rows[chunk]]) * widened(y[cols[chunk]])
        values[chunk], magnitudes[chunk] = products.sum(1), abs(products).sum(1)
    return Reference.of_sums(values, magnitudes, np.array(x.shape[1]), dtype_of(x))


def _sampled(matrix: scipy.sparse.csr_array, x: Any, y: Any, device: Device) -> list[Call]:
    # A transposed view keeps each dot product contiguous, which is torch's fast layout.
    columns = y.T

    def sampled(pattern: Any) -> Any:
        return device.torch.sparse.sampled_addmm(pattern, x, columns, beta=0).values()

    patterns = (torch_csr(matrix, index_type, device) for index_type in index_types(matrix.nnz))
    return [partial(sampled, pattern) for pattern in patterns]
