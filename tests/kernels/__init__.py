"""Kernels written in the language, each with a dense NumPy reference."""

from tests.kernels import attention, blocked, copies, graphs, ragged, spmm, tensors
from tests.kernels.case import Case, garbage

__all__ = ["CASES", "Case", "garbage"]

CASES = {
    name: value
    for module in (spmm, blocked, ragged, attention, tensors, graphs, copies)
    for name, value in vars(module).items()
    if isinstance(value, Case)
}
