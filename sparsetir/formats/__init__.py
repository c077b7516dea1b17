"""Sparse formats. An object holds a format's arrays, and rewrites kernels to use them."""

from sparsetir import script as _script  # noqa: F401  (Installs the printer.)
from sparsetir.formats._blocks import BSR, DBSR
from sparsetir.formats._decompose import format_decompose
from sparsetir.formats._fibers import CSF, ELL3D, csf_to_ell3d
from sparsetir.formats._format import Format
from sparsetir.formats._hyb import Hyb, column_part_hyb
from sparsetir.formats._rows import COO, CSR, DCSR, ELL
from sparsetir.formats._rule import FormatRewriteRule
from sparsetir.formats._srbcrs import SRBCRS, condense

__all__ = [
    "BSR",
    "COO",
    "CSF",
    "CSR",
    "DBSR",
    "DCSR",
    "ELL",
    "ELL3D",
    "SRBCRS",
    "Format",
    "FormatRewriteRule",
    "Hyb",
    "column_part_hyb",
    "condense",
    "csf_to_ell3d",
    "format_decompose",
]
