"""Turns loops into vector statements, where each access is contiguous or the same in all lanes."""

from tvm import ir, tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Expr, Load, Stmt, Var
from sparsetir._tvm.operators import COMPARISONS, RING
from sparsetir.backend.loops.fusing import body_at

_LANEWISE = (*RING, tirx.Div, tirx.Min, tirx.Max)


class NotVectorizable(Exception):
    """The loop stays scalar, which is always right."""


def start_of_run(offset: Expr, var: Var) -> Expr | None:
    """``base``, if ``offset`` is ``base + var``."""
    moving = [term for term in prover.terms(offset) if rewrite.uses(term[1], [var])]
    is_plain = all(len(factors) == 1 and factors[0].same_as(var) for _, factors in moving)
    if not is_plain or sum(scale for scale, _ in moving) != 1:
        return None
    return rewrite.substitute(offset, {var: nodes.integer(0, nodes.dtype_of(var))})


class Vectorizer:
    """Builds one vector statement for ``lanes`` steps of a loop over flat buffers.

    ``functions`` names the intrinsics that the target has for vectors, "select" among them.
    ``runs`` collects the buffer and the first offset of each vector access.
    """

    def __init__(self, var: Var, lanes: int, functions: frozenset[str]) -> None:
        self.var, self.lanes, self.functions = var, lanes, functions
        self.runs: list[tuple[Var, Expr]] = []

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.SeqStmt):
            return nodes.sequence(map(self.statement, stmt.seq))
        if isinstance(stmt, tirx.IfThenElse) and not self._varies(stmt.condition):
            return rewrite.map_substatements(stmt, self.statement)
        if not isinstance(stmt, tirx.BufferStore):
            raise NotVectorizable
        return tirx.BufferStore(
            stmt.buffer, self._value(stmt.value), [self._run(stmt.buffer, stmt.indices[0])]
        )

    def _varies(self, value: Expr) -> bool:
        return rewrite.uses(value, [self.var])

    def _run(self, buffer: Var, offset: Expr) -> Expr:
        start = start_of_run(offset, self.var)
        if start is None or nodes.dtype_of(buffer) == "bool" or "x" in nodes.dtype_of(buffer):
            raise NotVectorizable
        self.runs.append((buffer, start))
        return tirx.Ramp(start, nodes.integer(1, nodes.dtype_of(start)), self.lanes)

    def _value(self, value: Expr) -> Expr:
        if not self._varies(value):
            return tirx.Broadcast(value, self.lanes)
        dtype = f"{nodes.dtype_of(value)}x{self.lanes}"
        can_select = "select" in self.functions
        if _has_special_cases(value):
            raise NotVectorizable
        if isinstance(value, Load):
            return tirx.BufferLoad(value.source, [self._run(value.source, value.indices[0])])
        if isinstance(value, _LANEWISE) or (isinstance(value, COMPARISONS) and can_select):
            return type(value)(self._value(value.a), self._value(value.b))
        if isinstance(value, tirx.Cast):
            return tirx.Cast(dtype, self._value(value.value))
        if isinstance(value, tirx.Select) and can_select:
            return tirx.Select(*map(self._value, rewrite.children(value)))
        if nodes.is_call(value, "if_then_else") and not self._varies(value.args[0]):
            arguments = [value.args[0], *map(self._value, value.args[1:])]
            return ir.Call(value.op, arguments, ret_ty=ir.PrimType(dtype))
        if nodes.call_name(value) in self.functions:
            return ir.Call(value.op, list(map(self._value, value.args)), ret_ty=ir.PrimType(dtype))
        raise NotVectorizable


def _has_special_cases(value: Expr) -> bool:
    if isinstance(value, tirx.Cast):
        return "float" in nodes.dtype_of(value.value) and "float" not in nodes.dtype_of(value)
    return isinstance(value, tirx.Div) and nodes.is_integer(value)


def split_guard(loop: Stmt) -> tuple[list[Expr], Stmt]:
    """Tests that show the loop's guard to hold in all steps, and the loop without the guard."""
    branch, var = loop.body, loop.loop_var
    if not isinstance(branch, tirx.IfThenElse) or branch.else_case is not None:
        return [], loop
    tests = []
    for test in nodes.conjuncts(branch.condition):
        if not rewrite.uses(test, [var]):
            tests.append(test)
            continue
        is_order = isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) and nodes.dtype_of(
            test.a
        ) in ("int32", "int64")
        gaps = [test.a - test.b, test.b - test.a] if is_order else []
        if all(start_of_run(gap, var) is None for gap in gaps):
            return [], loop
        tests += [rewrite.substitute(test, {var: end}) for end in (loop.min, loop.extent - 1)]
    if rewrite.read_buffers(tests) & rewrite.written_buffers(branch):
        return [], loop
    return tests, nodes.with_loop(loop, body=branch.then_case)


def vector_run(
    loop: Stmt, start: Expr, lanes: int, functions: frozenset[str]
) -> tuple[Stmt, list[tuple[Var, Expr]]]:
    """``lanes`` steps of ``loop`` from ``start`` as vector statements, and their accesses."""
    lane = Var("lane", nodes.dtype_of(loop.loop_var))
    vectorizer = Vectorizer(lane, lanes, functions)
    return vectorizer.statement(body_at(loop, start + lane)), vectorizer.runs


def scalar_rest(loop: Stmt, start: Expr, kind: int = nodes.SERIAL) -> Stmt:
    """The steps of ``loop`` from ``start``."""
    if nodes.as_int(loop.extent - start) == 0:
        return nodes.nothing()
    name = loop.loop_var.name
    return nodes.new_loop(name, loop.extent - start, lambda k: body_at(loop, start + k), kind)
