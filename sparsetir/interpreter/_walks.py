"""Compiles the visit of an iteration's points. Fusion changes neither them nor their order."""

from collections.abc import Mapping, Sequence

from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Expr
from sparsetir.interpreter._arithmetic import numpy_type
from sparsetir.interpreter._expressions import Expressions
from sparsetir.interpreter._scope import Compiled, Frame, Scope
from sparsetir.ir import SpIterVar


def compile_walk(
    variables: Sequence[SpIterVar],
    body: Compiled,
    scope: Scope,
    widened: Mapping[SpIterVar, Expr] | None = None,
) -> Compiled:
    """Runs ``body`` at each point. A ``widened`` variable takes all values below its extent."""
    for variable in reversed(variables):
        if widened and variable in widened:
            body = _whole_dimension(variable, widened[variable], body, scope)
        else:
            body = _stored_points(variable, body, scope)
    return body


def _whole_dimension(variable: SpIterVar, extent: Expr, body: Compiled, scope: Scope) -> Compiled:
    slot, kind = scope.slot(variable.var), numpy_type(nodes.dtype_of(variable.var))
    count = Expressions(scope).value(extent)

    def run(frame: Frame) -> None:
        for coordinate in range(count(frame)):
            frame[slot] = kind(coordinate)
            body(frame)

    return run


def _stored_points(variable: SpIterVar, body: Compiled, scope: Scope) -> Compiled:
    slot, kind = scope.slot(variable.var), numpy_type(nodes.dtype_of(variable.var))
    position_slot, level_slot = scope.slot(variable), scope.slot(variable.axis)
    row_number = _row_number(variable, scope)

    def run(frame: Frame) -> None:
        level, number = frame[level_slot], row_number(frame)
        if number is None:
            return
        row = level.row(number)
        for position, coordinate in zip(row, level.coordinates(row), strict=True):
            frame[position_slot], frame[slot] = position, kind(coordinate)
            body(frame)

    return run


def _row_number(variable: SpIterVar, scope: Scope) -> Compiled:
    parent = scope.parent(variable)
    if parent is None:
        return lambda frame: 0
    if variable.attached_to is None:
        position = scope.slot(parent)
        return lambda frame: frame[position]
    root, coordinate = scope.slot(variable.axis.chain[0]), scope.slot(parent.var)
    return lambda frame: frame[root].find(0, int(frame[coordinate]))
