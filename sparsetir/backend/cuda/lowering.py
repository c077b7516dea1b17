"""Atomics and arithmetic, as CUDA has them."""

import struct

from tvm import ir, tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt
from sparsetir.backend.loops.atomics import (
    address_of,
    check_order,
    map_atomics,
    swap_loop,
    update_of,
)
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.tidy import as_branch

_NATIVE = {
    **{("sum", dtype): "atomicAdd" for dtype in ("float32", "float64", "int32", "uint32")},
    **{("max", dtype): "atomicMax" for dtype in ("int32", "uint32")},
    **{("min", dtype): "atomicMin" for dtype in ("int32", "uint32")},
}
_NOT_MATH = ("if_then_else", "reinterpret", "call_extern", "call_pure_extern", "type_annotation")


def lower_atomics(body: Stmt, function: LoopFunction) -> Stmt:
    def lower(store: Stmt) -> Stmt:
        if nodes.scope_of(store.buffer) not in ("global", "shared"):
            return store
        update, dtype = update_of(store), nodes.dtype_of(store.buffer)
        check_order(update, function)
        if (name := _NATIVE.get((update.reducer, dtype))) is None:
            return swap_loop(update, "atomicCAS")
        value = nodes.cast(update.value, dtype)
        return tirx.Evaluate(tirx.call_extern(dtype, name, address_of(update), value))

    return map_atomics(body, lower)


def with_exact_doubles(body: Stmt) -> Stmt:
    """TVM prints a float64 constant with 15 decimals, which turns a small one into 0."""

    def exact(constant: Expr) -> Expr:
        value = constant.value
        if (
            nodes.dtype_of(constant) != "float64"
            or float(f"{value:.15f}") == value
            or value != value
        ):
            return constant
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return tirx.call_pure_extern("float64", "__longlong_as_double", tirx.const(bits, "int64"))

    return rewrite.transform(body, tirx.FloatImm, exact)


def lower_arithmetic(body: Stmt) -> Stmt:
    """CUDA lacks many functions of 16-bit floats, so they are computed in float32."""

    def widen(call: Expr) -> Expr:
        is_math = nodes.is_scalar(call) and nodes.call_name(call) not in _NOT_MATH
        if not is_math or nodes.dtype_of(call) not in nodes.HALF_TYPES:
            return call
        arguments = [nodes.cast(argument, "float32") for argument in call.args]
        wide = ir.Call(call.op, arguments, ret_ty=ir.PrimType("float32"))
        return nodes.cast(wide, nodes.dtype_of(call))

    return rewrite.transform(body, nodes.Call, widen)


def with_short_circuits(body: Stmt) -> Stmt:
    """TVM prints an ``if_then_else`` ahead of its statement, outside the test that guards it."""

    def guarded(both: Expr) -> Expr:
        calls = rewrite.find(both.b, nodes.Call)
        return as_branch(both) if any(nodes.is_call(c, "if_then_else") for c in calls) else both

    return rewrite.transform(body, (tirx.And, tirx.Or), guarded)
