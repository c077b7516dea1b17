"""Drops loops of one step and guards that always hold, and moves guards out of loops."""

from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir._tvm.prover import Facts, simplify

DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


def tidy(body: Stmt) -> Stmt:
    return _Tidying().visit(body)


class _Tidying(rewrite.Rewriter):
    def __init__(self) -> None:
        self.facts = Facts()
        self.zeros: dict[Var, Expr] = {}

    def visit_Var(self, var: Var) -> Expr:
        return self.zeros.get(var, var)

    def visit(self, node: Any) -> Any:
        new = super().visit(node)
        is_division = isinstance(new, tirx.FloorDiv | tirx.FloorMod) and nodes.is_integer(new)
        return self.facts.simplify(new) if is_division else new

    def visit_For(self, loop: Stmt) -> Stmt:
        extent, outer = self.visit(loop.extent), self.facts
        if nodes.as_int(extent) == 1 and loop.kind in (nodes.SERIAL, nodes.UNROLLED):
            self.zeros[loop.loop_var] = loop.min
            return self.visit(loop.body)
        # TVM takes an extent that holds a load for a constant of the whole function.
        if not rewrite.read_buffers(extent):
            self.facts = outer.within(loop.loop_var, extent)
        body = self.visit(loop.body)
        self.facts = outer
        is_empty = all(isinstance(stmt, tirx.AllocBuffer) for stmt in nodes.statements(body))
        if is_empty or nodes.as_int(extent) == 0:
            return nodes.nothing()
        return _narrowed(_guards_outside(nodes.with_loop(loop, extent=extent, body=body)))

    def visit_IfThenElse(self, branch: Stmt) -> Stmt:
        tests = nodes.conjuncts(self.visit(branch.condition))
        tests = [t for t in tests if rewrite.read_buffers(t) or not self._always_holds(t)]
        then = self.visit(branch.then_case)
        if branch.else_case is not None:
            return nodes.guarded(tests, then, self.visit(branch.else_case))
        if isinstance(then, tirx.IfThenElse) and then.else_case is None:
            return nodes.guarded([*tests, then.condition], then.then_case)
        return nodes.guarded(tests, then)

    def _always_holds(self, test: Expr) -> bool:
        is_exact = all(map(_is_exact, rewrite.find(test, Var)))
        return is_exact and self.facts.proves(test)


def _is_exact(var: Var) -> bool:
    return nodes.is_scalar(var) and nodes.is_integer(var)


def _narrowed(loop: Stmt) -> Stmt:
    """``for k in range(8): if k + 16 < 21`` takes five steps."""
    branch = loop.body if isinstance(loop, tirx.For) and not nodes.thread_of(loop) else None
    if not isinstance(branch, tirx.IfThenElse) or branch.else_case is not None:
        return loop
    count, rest = nodes.as_int(loop.extent), []
    for test in nodes.conjuncts(branch.condition):
        is_bound = count is not None and isinstance(test, tirx.LT) and nodes.is_integer(test.a)
        end = nodes.as_int(simplify(test.b - test.a + loop.loop_var)) if is_bound else None
        if count is None or end is None:
            rest.append(test)
        else:
            count = max(0, min(count, end))
    if not count:
        return loop if count is None else nodes.nothing()
    return nodes.with_loop(loop, extent=count, body=nodes.guarded(rest, branch.then_case))


def _guards_outside(loop: Stmt) -> Stmt:
    branch = loop.body
    if not isinstance(branch, tirx.IfThenElse) or branch.else_case is not None:
        return loop
    inside: list[Expr] = []
    outside: list[Expr] = []
    changed = {loop.loop_var, *rewrite.written_buffers(branch)}
    for test in nodes.conjuncts(branch.condition):
        # A test that can fault must not run where it did not before.
        is_reached = not inside and bool(nodes.as_int(loop.extent))
        moves = not rewrite.uses(test, changed) and (is_reached or not can_fault(test))
        (outside if moves else inside).append(test)
    return nodes.guarded(
        outside, nodes.with_loop(loop, body=nodes.guarded(inside, branch.then_case))
    )


def can_fault(value: Expr) -> bool:
    """Whether evaluating ``value`` loads from memory or may divide by zero."""
    divides = any(not nodes.as_int(node.b) for node in rewrite.find(value, DIVISIONS))
    return divides or bool(rewrite.read_buffers(value))


def as_branch(both: Expr) -> Expr:
    """An ``and`` or an ``or`` that evaluates its second operand only if it must."""
    if isinstance(both, tirx.And):
        return _branch(both.a, both.b, tirx.const(False))
    return _branch(both.a, tirx.const(True), both.b)


def _branch(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    """TVM takes exponential time over branches that nest in each other's tests."""
    if nodes.is_call(test, "if_then_else"):
        first, second, rest = test.args
        if nodes.as_int(rest) == 0 and nodes.as_int(otherwise) == 0:
            return tirx.if_then_else(first, _branch(second, then, otherwise), otherwise)
    return tirx.if_then_else(test, then, otherwise)
