"""Atomics and arithmetic, as CUDA has them."""

import struct

from tvm import tirx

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


def wrapping(kind: type, a: Expr, b: Expr) -> Expr:
    """In C++ only unsigned sums wrap, and narrow ones are computed as ``int``."""
    bits = max(8 * nodes.itemsize(nodes.dtype_of(a).partition("x")[0]), 32)
    carrier = nodes.retyped(a, f"uint{bits}")
    return nodes.cast(kind(nodes.cast(a, carrier), nodes.cast(b, carrier)), nodes.dtype_of(a))


def with_short_circuits(body: Stmt) -> Stmt:
    """TVM prints an ``if_then_else`` ahead of its statement, outside the test that guards it."""

    def guarded(both: Expr) -> Expr:
        calls = rewrite.find(both.b, nodes.Call)
        return as_branch(both) if any(nodes.is_call(c, "if_then_else") for c in calls) else both

    return rewrite.transform(body, (tirx.And, tirx.Or), guarded)
