"""The passes. Each function takes a PrimFunc or an IRModule, and gives the same kind back."""

from typing import Any

from tvm.ir.transform import Pass

from sparsetir import script as _script  # noqa: F401  (Installs the printer.)
from sparsetir.transform._pass import FuncOrModule, apply, as_pass
from sparsetir.transform.lower_buffer import lower_buffers
from sparsetir.transform.lower_iter import lower_iterations
from sparsetir.transform.preprocess import extract_preprocess, remove_preprocess
from sparsetir.transform.specialize import replace_loads
from sparsetir.transform.unused import remove_unused_args

__all__ = [
    "ExtractPreprocess",
    "LowerSparseBuffer",
    "LowerSparseIter",
    "RemovePreprocess",
    "RemoveUnusedArgs",
    "lower_sparse_buffer",
    "lower_sparse_iter",
    "specialize_buffer",
]


def lower_sparse_iter(mod: FuncOrModule) -> FuncOrModule:
    """Stage I to stage II: iterations become loops and blocks, and coordinates positions."""
    return apply(lower_iterations, mod, "lower_sparse_iter")


def lower_sparse_buffer(mod: FuncOrModule) -> FuncOrModule:
    """Stage II to stage III: sparse buffers become flat."""
    return apply(lower_buffers, mod, "lower_sparse_buffer")


def specialize_buffer(mod: FuncOrModule, name: str, idx_map: Any) -> FuncOrModule:
    """Replaces each load of the read-only buffer ``name`` by ``idx_map(*indices)``."""
    return apply(lambda program: replace_loads(program, name, idx_map), mod, "specialize_buffer")


def LowerSparseIter() -> Pass:
    """``lower_sparse_iter`` as a TVM pass."""
    return as_pass(lower_iterations, "LowerSparseIter")


def LowerSparseBuffer() -> Pass:
    """``lower_sparse_buffer`` as a TVM pass."""
    return as_pass(lower_buffers, "LowerSparseBuffer")


def ExtractPreprocess() -> Pass:
    """Keeps what is annotated ``preprocess``. Temporaries that the rest reads become parameters."""
    return as_pass(extract_preprocess, "ExtractPreprocess")


def RemovePreprocess() -> Pass:
    """Drops what is annotated ``preprocess``. Temporaries that it fills become parameters."""
    return as_pass(remove_preprocess, "RemovePreprocess")


def RemoveUnusedArgs() -> Pass:
    """Drops the parameters that the body does not use."""
    return as_pass(remove_unused_args, "RemoveUnusedArgs")
