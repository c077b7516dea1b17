"""Names values that an expression uses several times, and later moves them into statements.

TVM simplifies a named value again for each name within it, which takes exponential time. A
value in a local buffer is out of its sight, and the compilers after it keep that in a register.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var


def let(body: Callable[..., Expr], *values: Expr) -> Expr:
    """``body`` of the values, each of which is evaluated once."""
    names = [value if _is_simple(value) else Var("held", value.ty) for value in values]
    result = body(*names)
    for name, value in reversed(list(zip(names, values, strict=True))):
        result = result if name is value else tirx.Let(name, value, result)
    return result


def _is_simple(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, Var | tirx.IntImm | tirx.FloatImm)


def without_lets(body: Stmt) -> Stmt:
    return _Lifting().visit(body)


class _Lifting(rewrite.Rewriter):
    def __init__(self) -> None:
        self.before: list[Stmt] = []
        self.values: dict[Var, Expr] = {}

    @contextlib.contextmanager
    def _apart(self) -> Iterator[list[Stmt]]:
        outer, self.before = self.before, []
        yield self.before
        self.before = outer

    def visit(self, node: Any) -> Any:
        if not self.values and not rewrite.holds(node, (tirx.Let, nodes.Call)):
            return node
        if not isinstance(node, Stmt):
            return super().visit(node)
        with self._apart() as before:
            lifted = super().visit(node)
        return nodes.sequence([*before, lifted])

    def visit_Var(self, var: Var) -> Expr:
        return self.values.get(var, var)

    def _cell(self, model: Expr) -> tuple[Callable[[Expr], Stmt], Expr]:
        """How to write a new cell for a value like ``model``, and how to read it."""
        dtype, _, lanes = nodes.dtype_of(model).partition("x")
        stored = "int32" if dtype == "bool" else dtype
        cell = nodes.new_buffer("held", [int(lanes or 1)], stored, "local")
        self.before.append(tirx.AllocBuffer(cell))
        index = tirx.Ramp(0, 1, int(lanes)) if lanes else 0
        read = nodes.load(cell, [index])
        read = tirx.NE(read, nodes.like(0, read)) if dtype == "bool" else read
        return lambda value: nodes.store(cell, [index], value), read

    def _held(self, value: Expr) -> Expr:
        write, read = self._cell(value)
        self.before.append(write(value))
        return read

    def visit_Let(self, node: Expr) -> Expr:
        self.values[node.var] = self._held(self.visit(node.value))
        return self.visit(node.body)

    def visit_While(self, loop: Stmt) -> Stmt:
        condition = self.visit(loop.condition)
        again = [stmt for stmt in self.before if not isinstance(stmt, tirx.AllocBuffer)]
        body = nodes.sequence([self.visit(loop.body), *map(rewrite.renew, again)])
        return tirx.While(condition, body)

    def visit_And(self, both: Expr) -> Expr:
        return self._choice(both.a, [both.b, tirx.const(False)], lambda a, b, _: tirx.And(a, b))

    def visit_Or(self, either: Expr) -> Expr:
        return self._choice(either.a, [tirx.const(True), either.b], lambda a, _, b: tirx.Or(a, b))

    def visit_Call(self, call: Expr) -> Expr:
        if not nodes.is_call(call, "if_then_else"):
            return self.rebuild(call)

        def chosen(test: Expr, then: Expr, otherwise: Expr) -> Expr:
            # TVM simplifies a test once more for each branch, and for the branches within it.
            test = self._held(test) if rewrite.find(test, nodes.Call) else test
            return tirx.if_then_else(test, then, otherwise)

        return self._choice(call.args[0], list(call.args)[1:], chosen)

    def _choice(self, test: Expr, arms: list[Expr], plain: Callable[..., Expr]) -> Expr:
        """What an arm needs runs only where that arm is taken."""
        test, values, preludes = self.visit(test), [], []
        for arm in arms:
            with self._apart() as prelude:
                values.append(self.visit(arm))
            preludes.append(prelude)
        if not any(preludes):
            return plain(test, *values)
        write, read = self._cell(values[0])
        branches = [nodes.sequence([*p, write(v)]) for p, v in zip(preludes, values, strict=True)]
        self.before.append(nodes.guarded([test], *branches))
        return read
