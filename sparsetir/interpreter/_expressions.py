"""Compiles expressions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Expr, Load, Var
from sparsetir.errors import ProgramError
from sparsetir.interpreter._arithmetic import (
    EXACT_FUNCTIONS,
    OPERATORS,
    REAL_FUNCTIONS,
    convert,
    numpy_type,
)
from sparsetir.interpreter._scope import Compiled, Frame, Scope
from sparsetir.ir.buffer import as_position


def unsupported(node: Any) -> ProgramError:
    name = nodes.call_name(node)
    what = f"T.{name}" if name else f"a {type(node).__name__}"
    return ProgramError(f"the interpreter cannot run {what}; use sparsetir.build")


class Expressions:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def result_type(self, expr: Expr) -> Any:
        return numpy_type(nodes.dtype_of(expr))

    def value(self, expr: Expr) -> Compiled:
        if type(expr) in OPERATORS:
            apply, a, b = OPERATORS[type(expr)], self.value(expr.a), self.value(expr.b)
            return lambda frame: apply(a(frame), b(frame))
        match expr:
            case tirx.IntImm() | tirx.FloatImm():
                with np.errstate(over="ignore"):
                    constant = self.result_type(expr)(expr.value)
                return lambda frame: constant
            case Var() if nodes.is_scalar(expr):
                slot = self.scope.slot(expr)
                return lambda frame: frame[slot]
            case Load():
                return self._load(expr)
            case tirx.Cast():
                kind, a = self.result_type(expr), self.value(expr.value)
                return lambda frame: convert(a(frame), kind)
            case tirx.And():
                a, b = self.value(expr.a), self.value(expr.b)
                return lambda frame: a(frame) and b(frame)
            case tirx.Or():
                a, b = self.value(expr.a), self.value(expr.b)
                return lambda frame: a(frame) or b(frame)
            case tirx.Not() | tirx.BitwiseNot():
                a = self.value(expr.a)
                return lambda frame: ~a(frame)
            case tirx.Select():
                return self._choice(expr.condition, expr.true_value, expr.false_value)
            case tirx.Let():
                return self._let(expr)
            case ir.Call():
                return self._call(expr)
        raise unsupported(expr)

    def integers(self, exprs: Sequence[Expr]) -> Callable[[Frame], list[int]]:
        values = [self.value(expr) for expr in exprs]
        return lambda frame: [int(value(frame)) for value in values]

    def offset(self, buffer: Var, subscripts: Sequence[Expr]) -> Callable[[Frame], int | None]:
        """Finds the element of an access, if it is stored."""
        scope, sparse = self.scope, self.scope.program.buffers.get(buffer)
        offsets = list(map(as_position, subscripts))
        named = [dim for dim, offset in enumerate(offsets) if offset is not None]
        bare = [
            x if offset is None else offset for x, offset in zip(subscripts, offsets, strict=True)
        ]
        slot, coordinates = scope.slot(buffer), Expressions(scope).integers(bare)
        fixed = {dim for last in named for dim in sparse._layout.chain(last)} if sparse else set()
        owners: list[int | None] = []
        if sparse is not None:
            for axis, owner in zip(sparse.axes, scope.owners(sparse, subscripts), strict=True):
                if owner is None and axis.is_sparse and axis.sorted and len(owners) not in fixed:
                    scope.searched.add(axis.name)
                owners.append(None if owner is None else scope.slot(owner))

        def locate(frame: Frame) -> int | None:
            positions = [None if owner is None else frame[owner] for owner in owners]
            addressing, values = frame[slot].addressing, coordinates(frame)
            if named and not addressing.place(named, values, positions):
                return None
            return addressing.offset(values, positions)

        return locate

    def _load(self, load: Load) -> Compiled:
        slot, locate = self.scope.slot(load.source), self.offset(load.source, load.indices)

        def read(frame: Frame) -> Any:
            storage, offset = frame[slot], locate(frame)
            return storage.default if offset is None else storage.elements[offset]

        return read

    def _choice(self, condition: Expr, then: Expr, otherwise: Expr) -> Compiled:
        test = Expressions(self.scope).value(condition)
        a, b = self.value(then), self.value(otherwise)
        return lambda frame: a(frame) if test(frame) else b(frame)

    def _let(self, expr: Expr) -> Compiled:
        slot, value, body = self.scope.slot(expr.var), self.value(expr.value), self.value(expr.body)

        def evaluate(frame: Frame) -> Any:
            frame[slot] = value(frame)
            return body(frame)

        return evaluate

    def _call(self, call: Expr) -> Compiled:
        name = nodes.call_name(call)
        if name == "if_then_else":
            return self._choice(*call.args)
        if name not in (*REAL_FUNCTIONS, *EXACT_FUNCTIONS, "reinterpret"):
            raise unsupported(call)
        kind, args = self.result_type(call), [self.value(arg) for arg in call.args]
        if name in REAL_FUNCTIONS:
            real = REAL_FUNCTIONS[name]
            return lambda frame: kind(real(*(np.float64(arg(frame)) for arg in args)))
        if name in EXACT_FUNCTIONS:
            exact = EXACT_FUNCTIONS[name]
            return lambda frame: kind(exact(*(arg(frame) for arg in args)))
        return lambda frame: np.array(args[0](frame)).view(kind)[()]
