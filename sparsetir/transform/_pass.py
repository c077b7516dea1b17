"""Turns a rewrite of programs into a TVM pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import tvm_ffi
from tvm import IRModule, tirx
from tvm.ir import transform

from sparsetir.errors import ProgramError
from sparsetir.ir.program import Program, decode, encode, has_tables

FuncOrModule = TypeVar("FuncOrModule", tirx.PrimFunc, IRModule)
Rewrite = Callable[[Program], Program]

# Otherwise it would come out of a TVM pass as a RuntimeError.
tvm_ffi.register_error(ProgramError)


def apply(rewrite: Rewrite, source: FuncOrModule, who: str) -> FuncOrModule:
    """Rewrites a function, or the functions of a module.

    Beside sparse functions, a module's ordinary ones are left alone.
    """
    if isinstance(source, tirx.PrimFunc):
        return encode(rewrite(decode(source)))
    if not isinstance(source, IRModule):
        raise ProgramError(f"{who} takes a PrimFunc or an IRModule, not a {type(source).__name__}")
    functions = dict(source.functions.items())
    chosen = [name for name, func in functions.items() if has_tables(func)]
    for name in chosen or [n for n, func in functions.items() if isinstance(func, tirx.PrimFunc)]:
        functions[name] = encode(rewrite(decode(functions[name])))
    return IRModule(functions, attrs=source.attrs, global_infos=source.global_infos)


def as_pass(rewrite: Rewrite, name: str) -> transform.Pass:
    def run(module: IRModule, _context: Any) -> IRModule:
        return apply(rewrite, module, name)

    return transform.module_pass(run, opt_level=0, name=f"sparsetir.{name}")
