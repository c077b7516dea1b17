"""SpMM, SDDMM and their backward passes by cuSPARSE, as torch calls it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparsetir.bench._bundle.structures import Structure


def job_of(
    operator: str, given: Structure, inputs: list[Any], grads: list[Any]
) -> Callable[[], list[Any]]:
    """Both the matrix and its transpose are made beforehand, which favours torch."""
    X, order = inputs[0], np.argsort(given["cols"], kind="stable")
    own = torch.tensor(given["values"]).to(X)
    values = (*inputs, own)[1] if operator == "spmm" else (*grads, own)[0]
    A = _csr(given["rows"], given["cols"], values, len(X))
    turned = values[torch.tensor(order, device=X.device)]
    At = _csr(given["cols"][order], given["rows"][order], turned, len(X))

    def sampled(left: Any, right: Any) -> Any:
        return torch.sparse.sampled_addmm(A, left, right.T, beta=0).values()

    def spmm() -> list[Any]:
        return [A @ X, At @ grads[0], sampled(grads[0], X)] if grads else [A @ X]

    def sddmm() -> list[Any]:
        return [sampled(*inputs), A @ inputs[1], At @ X] if grads else [sampled(*inputs)]

    return spmm if operator == "spmm" else sddmm


def _csr(rows: np.ndarray, cols: np.ndarray, values: Any, size: int) -> Any:
    arrays = (np.searchsorted(rows, np.arange(size + 1)), cols)
    indptr, indices = (torch.tensor(x, dtype=torch.int32, device=values.device) for x in arrays)
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(indptr, indices, values, (size, size))
