"""Operators. Each is planned once for a structure, and then called many times."""

from sparsetir.ops._attention import SparseAttention, sparse_attention
from sparsetir.ops._conv import SparseConv, sparse_conv
from sparsetir.ops._plan import Plan
from sparsetir.ops._rgcn import RGCN, rgcn
from sparsetir.ops._sddmm import SDDMM, sddmm
from sparsetir.ops._spec import from_spec
from sparsetir.ops._spmm import SpMM, spmm

__all__ = [
    "RGCN",
    "SDDMM",
    "Plan",
    "SpMM",
    "SparseAttention",
    "SparseConv",
    "from_spec",
    "rgcn",
    "sddmm",
    "sparse_attention",
    "sparse_conv",
    "spmm",
]
