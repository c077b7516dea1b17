"""Operators. Each is planned once for a structure, and then called many times."""

from sparsetir.ops._spmm import SpMM, spmm

__all__ = ["SpMM", "spmm"]
