"""Spells out what integers do at their edges, where LLVM and C++ leave it undefined.

Sums and products wrap. A division by 0 gives 0, and a shift by too much drops every bit. A float
beyond an integer type becomes its nearest end, and NaN becomes 0.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.constants import limits_of
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir._tvm.operators import BINARY, COMPARISONS, DIVISIONS, RING, SHIFTS
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.lets import let
from sparsetir.ir.ranges import MODEST, Ranges, as_wrapped

# Makes a sum, difference or product that may overflow, from its kind and operands.
Wrapping = Callable[[type, Expr, Expr], Expr]


def with_integers_defined(
    body: Stmt, function: LoopFunction, wrapping: Wrapping, counters: dict[Var, Expr], slack: int
) -> Stmt:
    """``counters`` gives the extents of variables that no loop in ``body`` defines.

    A comparison of coordinates is widened if it may pass int32 by more than ``slack``.
    """
    defining = _Defining(function, wrapping, slack)
    for var, extent in counters.items():
        defining.modest.count(var, extent)
        defining.strict.count(var, extent)
    return defining.visit(body)


def _is_whole(node: Any) -> bool:
    return isinstance(node, Expr) and nodes.is_integer(node)


class _Defining(rewrite.Rewriter):
    def __init__(self, function: LoopFunction, wrapping: Wrapping, slack: int) -> None:
        self.modest, self.strict = Ranges(function.program, MODEST), Ranges(function.program)
        self.wrapping, self.slack = wrapping, slack

    def visit_For(self, loop: Stmt) -> Stmt:
        self.modest.count_loop(loop)
        self.strict.count_loop(loop)
        return nodes.with_loop(loop, extent=self._index(loop.extent), body=self.visit(loop.body))

    def visit_TensorLoad(self, load: Expr) -> Expr:
        return nodes.load(load.source, [self._as_it_is(load.indices[0])])

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        return nodes.store(
            store.buffer, [self._as_it_is(store.indices[0])], self.visit(store.value)
        )

    def _as_it_is(self, offset: Expr) -> Expr:
        """An offset is in range, or it is not used."""
        if isinstance(offset, (*RING, tirx.Ramp)):
            return rewrite.with_children(
                offset, list(map(self._as_it_is, rewrite.children(offset)))
            )
        return self.visit(offset)

    def _index(self, value: Expr) -> Expr:
        is_exact = self.modest.unwrapped(value).fits(nodes.dtype_of(value))
        return self._as_it_is(value) if is_exact else self.visit(value)

    def visit(self, node: Any) -> Any:
        if isinstance(node, COMPARISONS) and _is_whole(node.a):
            return self._comparison(node)
        if not _is_whole(node):
            return super().visit(node)
        if (inner := as_wrapped(node)) is not None:
            return self.visit(inner)
        if isinstance(node, RING):
            if self.strict.unwrapped(node).fits(nodes.dtype_of(node)) and _is_signed(node):
                return self.rebuild(node)
            return self._wrapped(type(node), self.visit(node.a), self.visit(node.b))
        if isinstance(node, DIVISIONS):
            return self._division(node)
        if isinstance(node, SHIFTS):
            return self._shift(node)
        if isinstance(node, tirx.Cast) and "float" in nodes.dtype_of(node.value):
            return _saturated(self.visit(node.value), nodes.dtype_of(node))
        if isinstance(node, tirx.BitwiseNot):
            return tirx.BitwiseXor(self.visit(node.a), nodes.like(-1, node))
        return super().visit(node)

    def _wrapped(self, kind: type, a: Expr, b: Expr) -> Expr:
        if kind is tirx.Sub:
            # TVM raises where it can fold an unsigned difference to less than 0.
            kind, b = tirx.Add, self._wrapped(tirx.Mul, b, nodes.like(-1, b))
        is_constant = nodes.as_int(a) is not None and nodes.as_int(b) is not None
        return BINARY[kind](a, b) if is_constant else self.wrapping(kind, a, b)

    def _comparison(self, test: Expr) -> Expr:
        sides, dtype = [test.a, test.b], nodes.dtype_of(test.a)
        is_index = dtype == "int32" and all(self.modest.unwrapped(x).fits(dtype) for x in sides)
        if is_index and not all(self.strict.unwrapped(x).fits(dtype, self.slack) for x in sides):
            return type(test)(*(self._as_it_is(nodes.in_int64(side)) for side in sides))
        return type(test)(*map(self._index, sides))

    def _division(self, node: Expr) -> Expr:
        kind, dividend, divisor = type(node), self.modest.of(node.a), self.modest.of(node.b)
        a, b = self._index(node.a), self._index(node.b)
        is_quotient = kind in (tirx.FloorDiv, tirx.Div)
        floors = kind in (tirx.FloorDiv, tirx.FloorMod) and _is_signed(node)
        if floors and (count := nodes.as_int(b)) and count > 0 and count.bit_count() == 1:
            return kind(a, b)
        may_be_negative = min(dividend.low, self.strict.of(node.a).low, divisor.low) < 0
        zero, one, minus_one = (nodes.like(number, node) for number in (0, 1, -1))

        def divided(a: Expr, b: Expr) -> Expr:
            # x86 traps on these divisors, the second when the dividend is the least integer.
            special = {0: zero, -1: self._wrapped(tirx.Sub, zero, a)}
            special = {k: v for k, v in special.items() if divisor.low <= k <= divisor.high}
            safe = b
            for number in special:
                safe = tirx.Select(tirx.EQ(b, nodes.like(number, b)), one, safe)
            result = (tirx.Div if is_quotient else tirx.Mod)(a, safe)
            if floors and may_be_negative:
                rest = tirx.Mod(a, safe)
                crosses = tirx.LT(rest, zero)
                if divisor.low < 0:
                    crosses = tirx.Select(tirx.LT(b, zero), tirx.GT(rest, zero), crosses)
                result = tirx.Add(
                    result, tirx.Select(crosses, minus_one if is_quotient else b, zero)
                )
            for number, quotient in special.items() if is_quotient else ():
                result = tirx.Select(tirx.EQ(b, nodes.like(number, b)), quotient, result)
            return result

        is_plain = divisor.low > 0 and not (floors and may_be_negative)
        return divided(a, b) if is_plain else let(divided, a, b)

    def _shift(self, node: Expr) -> Expr:
        dtype, amount = nodes.dtype_of(node), self.strict.of(node.b)
        bits = 8 * nodes.itemsize(dtype)

        def shifted(a: Expr, b: Expr) -> Expr:
            if isinstance(node, tirx.RShift):
                return tirx.RShift(a, b)
            carrier = f"uint{max(bits, 32)}"
            return nodes.cast(tirx.LShift(nodes.cast(a, carrier), nodes.cast(b, carrier)), dtype)

        def guarded(a: Expr, b: Expr) -> Expr:
            last = nodes.like(bits - 1, b)
            is_within = tirx.EQ(tirx.BitwiseAnd(b, last), b)
            keeps_sign = isinstance(node, tirx.RShift) and _is_signed(node)
            beyond = tirx.RShift(a, last) if keeps_sign else nodes.like(0, a)
            return tirx.Select(is_within, shifted(a, tirx.BitwiseAnd(b, last)), beyond)

        a, b = self.visit(node.a), self.visit(node.b)
        return shifted(a, b) if amount.low >= 0 and amount.high < bits else let(guarded, a, b)


def _is_signed(value: Expr) -> bool:
    return nodes.dtype_of(value).startswith("int")


def _saturated(value: Expr, dtype: str) -> Expr:
    least, greatest = limits_of(dtype)

    def saturated(x: Expr) -> Expr:
        ends = [nodes.like(end, x) for end in (least, greatest + 1)]
        inside = tirx.Select(tirx.GT(x, ends[0]), tirx.Cast(dtype, x), tirx.IntImm(dtype, least))
        number = tirx.Select(tirx.GE(x, ends[1]), tirx.IntImm(dtype, greatest), inside)
        return tirx.Select(tirx.EQ(x, x), number, tirx.IntImm(dtype, 0))

    is_half = nodes.dtype_of(value) in nodes.HALF_TYPES
    return let(saturated, nodes.cast(value, "float32") if is_half else value)
