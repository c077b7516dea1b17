"""Wraps the finished statements as a function of addresses and scalars."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt, Var
from sparsetir.backend.loops.flattening import Flattening
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.ir.signature import free_sizes
from sparsetir.runtime.native import ENTRY


def entry_function(function: LoopFunction, flattening: Flattening, body: Stmt) -> tirx.PrimFunc:
    """The runtime has checked the arrays, so TVM is given only their addresses."""
    program, params, declarations, renamed = function.program, [], [], {}
    used = rewrite.used_vars(body)
    for var in (*program.params, *free_sizes(program), *function.workspaces):
        if nodes.is_scalar(var):
            params.append(var)
            continue
        params.append(Var(f"{var.name}_address", "int64"))
        if nodes.is_buffer(var) and _is_used(flattening.buffer(var), used, function):
            flat = flattening.buffer(var)
            flat = function.stand_ins.get(flat, flat)
            size, dtype = nodes.in_int64(nodes.shape_of(flat)[0]), nodes.dtype_of(flat)
            align = max(nodes.itemsize(dtype), function.alignments.get(var.name, 1))
            renamed[flat] = nodes.new_buffer(flat.name, [size], dtype, align=align)
            declarations.append(nodes.declaration(renamed[flat], params[-1]))
    body = nodes.sequence([*declarations, rewrite.substitute(body, renamed)])
    attrs = {"global_symbol": ENTRY, "tirx.noalias": True, "s_tir": True}
    return tirx.PrimFunc(params, body).with_attr(attrs)


def _is_used(flat: Var, used: set[Var], function: LoopFunction) -> bool:
    """TVM's CUDA launcher cannot even declare a buffer of bfloat16."""
    return flat in used or flat in function.stand_ins
