"""Renames variables, since TVM prints their names as they are or garbles them."""

import re
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from sparsetir._tvm import rewrite

# No list of the keywords, macros and functions that a name could meet in CUDA's headers would
# be complete, but none of them starts with this.
_PREFIX = "v_"


def with_names(root: Any, name_of: Callable[[ir.Var], str]) -> Any:
    """``root`` with each variable and buffer renamed, and nothing else changed."""
    renamed: dict[ir.Var, ir.Var] = {}

    def rename(var: ir.Var) -> ir.Var:
        if var not in renamed:
            new = ir.Var(name_of(var), tvm_ffi.structural_map(var.ty, (ir.Var, rename)))
            renamed[var] = renamed[new] = new
        return renamed[var]

    return tvm_ffi.structural_map(root, (ir.Var, rename), order="pre")


def with_harmless_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """``func`` with an ASCII identifier for each variable. TVM numbers those that repeat."""
    allocs = rewrite.find_statements(func.body, lambda stmt: isinstance(stmt, tirx.AllocBuffer))
    # TVM appends _ptr to these, which is as safe, and the simulator reports them by name.
    arrays = {alloc.buffer for alloc in allocs}

    def harmless(var: ir.Var) -> str:
        name = "_".join(re.findall("[A-Za-z0-9]+", var.name))
        return name if var in arrays and name[:1].isalpha() else _PREFIX + name

    return with_names(func, harmless)
