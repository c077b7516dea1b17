"""Operators. Each is planned once for a structure, and then called many times."""

from sparsetir.ops._sddmm import SDDMM, sddmm
from sparsetir.ops._spmm import SpMM, spmm

__all__ = ["SDDMM", "SpMM", "sddmm", "spmm"]
