"""Marks the integer arithmetic of stage I that may wrap, wherever proofs would look at it.

A subscript's own sums stay in view if they cannot wrap back into range, as ``Start[t] + r``
cannot: its guards then decide alike with wrapping and without. So do sums of multiples of
coordinates, which the back ends compute without overflow.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.constants import limits_of
from sparsetir._tvm.nodes import Expr, Load, Realize, Stmt, Var
from sparsetir._tvm.operators import COMPARISONS, DIVISIONS, RING
from sparsetir.ir.buffer import as_position, position
from sparsetir.ir.iteration import decode_iteration, is_iteration
from sparsetir.ir.program import Program
from sparsetir.ir.ranges import MODEST, Ranges, as_wrapped, wrapped
from sparsetir.ir.signature import size_variables

# ``(n + 15) // 16`` is taken as it is meant.
_SLACK = 2**16


def mark_wraps(program: Program) -> Program:
    return program.update(body=_Marking(program).visit(program.body))


class Tracking(rewrite.Rewriter):
    """Tells its ``ranges`` of each variable and local that it passes."""

    def __init__(self, program: Program, ranges: Iterable[Ranges]) -> None:
        self.program, self._ranges = program, list(ranges)
        stores = rewrite.find_statements(program.body, lambda s: isinstance(s, tirx.BufferStore))
        self._cells = {
            buffer
            for buffer, count in Counter(store.buffer for store in stores).items()
            if count == 1 and buffer not in set(program.params) and _is_integer_cell(buffer)
        }

    def is_definition(self, stmt: Stmt) -> bool:
        if isinstance(stmt, tirx.Bind):
            return nodes.is_integer(stmt.value)
        return isinstance(stmt, tirx.BufferStore) and stmt.buffer in self._cells

    def visit(self, node: Any) -> Any:
        for ranges in self._ranges if isinstance(node, Stmt) else ():
            if isinstance(node, tirx.For):
                ranges.count_loop(node)
            elif isinstance(node, Realize) and is_iteration(node):
                for var in decode_iteration(node, self.program.axes).sp_iter_vars:
                    is_bounded = self.program.is_bounded(var.axis)
                    ranges.count(var.var, var.axis.length if is_bounded else var.axis.positions)
            elif isinstance(node, Realize):
                for iter_var, value in zip(node.block.iter_vars, node.iter_values, strict=True):
                    ranges.define(iter_var.var, value)
        new = super().visit(node)
        if isinstance(node, Stmt) and self.is_definition(node):
            self._define(node, new)
        return new

    def _define(self, old: Stmt, new: Stmt) -> None:
        for ranges in self._ranges:
            ranges.define(old.var if isinstance(old, tirx.Bind) else old.buffer, old.value)


def _is_integer_cell(buffer: Var) -> bool:
    is_single = nodes.as_int(nodes.product(nodes.shape_of(buffer))) == 1
    return is_single and "int" in nodes.dtype_of(buffer)


class _Marking(Tracking):
    def __init__(self, program: Program) -> None:
        self.modest, self.strict = Ranges(program, MODEST), Ranges(program)
        self.sizes = set(size_variables(program))
        super().__init__(program, [self.modest, self.strict])

    def _define(self, old: Stmt, new: Stmt) -> None:
        super()._define(new, new)

    def visit_Bind(self, bind: Stmt) -> Stmt:
        return tirx.Bind(bind.var, self._inside(bind.value))

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        value = (self._inside if self.is_definition(store) else self.visit)(store.value)
        return nodes.store(store.buffer, list(map(self._index, store.indices)), value)

    def visit_TensorLoad(self, load: Expr) -> Expr:
        return nodes.load(load.source, list(map(self._index, load.indices)))

    def visit_For(self, loop: Stmt) -> Stmt:
        """Calls check that an extent made of sizes does not wrap."""
        is_size = not self.strict.unwrapped(loop.extent).from_data
        extent = self.visit(loop.extent) if is_size else self._index(loop.extent)
        step = None if loop.step is None else self._operand(loop.step)
        bounds = {"min": self._index(loop.min), "extent": extent, "step": step}
        return nodes.with_loop(loop, **bounds, body=self.visit(loop.body))

    def rebuild(self, node: Any) -> Any:
        if isinstance(node, COMPARISONS) and nodes.is_integer(node.a):
            return type(node)(self._index(node.a), self._index(node.b))
        if isinstance(node, DIVISIONS) and nodes.is_integer(node):
            return self._inside(node)
        return super().rebuild(node)

    def _inside(self, value: Expr) -> Expr:
        """``value`` with all marked but the sums and products at its top."""
        if not nodes.is_integer(value) or as_wrapped(value) is not None:
            return self.visit(value) if as_wrapped(value) is None else value
        if isinstance(value, Load | Var | tirx.IntImm):
            return self.visit(value)
        if isinstance(value, RING):
            return rewrite.with_children(value, [self._inside(value.a), self._inside(value.b)])
        value = rewrite.with_children(value, list(map(self._operand, rewrite.children(value))))
        if isinstance(value, DIVISIONS):
            is_size = rewrite.used_vars(value.b) <= self.sizes
            if not is_size and self.strict.of(value.b).low <= 0:
                return wrapped(value)
        return value if isinstance(value, RING) else self._whole(value)

    def _whole(self, value: Expr) -> Expr:
        dtype, span = nodes.dtype_of(value), self.strict.unwrapped(value)
        is_long = limits_of(dtype)[1] > 2**32 and self.modest.unwrapped(value).fits("int32")
        slack = 0 if span.from_data or not self.modest.unwrapped(value).fits(dtype) else _SLACK
        return value if span.fits(dtype, slack) or (is_long and slack) else wrapped(value)

    def _operand(self, value: Expr) -> Expr:
        """For an operation whose result depends on more than the low bits of its operands."""
        value = self._inside(value)
        return self._whole(value) if nodes.is_integer(value) else value

    def _index(self, value: Expr) -> Expr:
        if (offset := as_position(value)) is not None:
            return position(self._index(offset))
        value = self._inside(value)
        if not nodes.is_integer(value):
            return value
        return (
            self._in_view(value)
            if nodes.dtype_of(value) in ("int32", "int64")
            else self._whole(value)
        )

    def _in_view(self, value: Expr) -> Expr:
        if self._stays_out_of_range(value):
            return value
        if isinstance(value, tirx.Add | tirx.Sub):
            for parts in ([self._whole(value.a), value.b], [value.a, self._whole(value.b)]):
                if self._stays_out_of_range(total := type(value)(*parts)):
                    return total
        return wrapped(value)

    def _stays_out_of_range(self, value: Expr) -> bool:
        span, dtype = self.modest.unwrapped(value), nodes.dtype_of(value)
        if span.fits(dtype):
            return True
        least, greatest = limits_of(dtype)
        return span.from_data and least - _SLACK <= span.low and span.high <= greatest - least
