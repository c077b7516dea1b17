"""Drops the tests that follow from what calls check of the index arrays."""

from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import facts_inside
from sparsetir.analysis.reasoning import Atoms, Place
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.ir.ranges import MODEST, Ranges


def without_sure_guards(nest: Stmt, function: LoopFunction) -> Stmt:
    return _Dropping(nest, function).visit(nest)


class _Dropping(rewrite.Rewriter):
    def __init__(self, nest: Stmt, function: LoopFunction) -> None:
        self.guarantees, self.changing = function.guarantees, rewrite.written_buffers(nest)
        self.facts, self.ranges = Facts(), Ranges(function.program, MODEST)

    def visit_For(self, loop: Stmt) -> Stmt:
        self.ranges.count_loop(loop)
        outer, self.facts = self.facts, facts_inside(loop, loop.body, self.facts)
        body, self.facts = self.visit(loop.body), outer
        return nodes.with_loop(loop, body=body)

    def visit_IfThenElse(self, branch: Stmt) -> Stmt:
        otherwise = None if branch.else_case is None else self.visit(branch.else_case)
        return nodes.guarded(self._open(branch.condition), self.visit(branch.then_case), otherwise)

    def visit_Call(self, call: Any) -> Expr:
        if not nodes.is_call(call, "if_then_else"):
            return self.rebuild(call)
        return nodes.select(self._open(call.args[0]), *self.visit_all(list(call.args)[1:]))

    def _open(self, condition: Expr) -> list[Expr]:
        return [test for test in nodes.conjuncts(condition) if not self._is_sure(test)]

    def _is_sure(self, test: Expr) -> bool:
        is_order = isinstance(test, tirx.LT | tirx.GE) and nodes.is_integer(test.a)
        if not is_order or rewrite.uses(test, self.changing) or not self.ranges.is_certain(test):
            return False
        place = Place(Atoms(self.guarantees), self.facts)
        gap = place.poly(test.a) - place.poly(test.b)
        return place.proves(gap if isinstance(test, tirx.GE) else gap * -1 - 1)
