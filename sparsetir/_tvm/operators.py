"""Builds binary operations, and folds only what keeps its value.

TVM's own operators turn ``x * 0.0`` into 0 though ``x`` may be NaN, and raise at a divisor of 0.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from sparsetir._tvm import nodes
from sparsetir._tvm.constants import constant, value_of
from sparsetir._tvm.nodes import Expr

RING = (tirx.Add, tirx.Sub, tirx.Mul)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
SHIFTS = (tirx.LShift, tirx.RShift)


def _truncated(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return np.divide(a, b)
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: Any, b: Any) -> Any:
    return np.fmod(a, b) if isinstance(a, float) else a - b * _truncated(a, b)


def _unequal(a: Expr, b: Expr) -> Expr:
    dtype = max(map(nodes.dtype_of, (a, b)), key=nodes.itemsize)
    return tirx.NE(nodes.cast(a, dtype), nodes.cast(b, dtype))


# For each kind of node: TVM's operator, and its meaning on numbers.
_OPERATORS: dict[type, tuple[Callable[[Expr, Expr], Expr], Callable[[Any, Any], Any]]] = {
    tirx.Add: (operator.add, operator.add),
    tirx.Sub: (operator.sub, operator.sub),
    tirx.Mul: (operator.mul, operator.mul),
    tirx.Div: (tirx.div, _truncated),
    tirx.Mod: (tirx.truncmod, _remainder),
    tirx.FloorDiv: (tirx.floordiv, operator.floordiv),
    tirx.FloorMod: (tirx.floormod, operator.mod),
    tirx.Min: (tirx.min, lambda a, b: a if a < b or a != a else b),
    tirx.Max: (tirx.max, lambda a, b: a if a > b or a != a else b),
    tirx.EQ: (lambda a, b: a.equal(b), operator.eq),
    tirx.NE: (_unequal, operator.ne),
    tirx.LT: (operator.lt, operator.lt),
    tirx.LE: (operator.le, operator.le),
    tirx.GT: (operator.gt, operator.gt),
    tirx.GE: (operator.ge, operator.ge),
    tirx.And: (tirx.all, operator.and_),
    tirx.Or: (tirx.any, operator.or_),
    tirx.LShift: (operator.lshift, operator.lshift),
    tirx.RShift: (operator.rshift, operator.rshift),
    tirx.BitwiseAnd: (operator.and_, operator.and_),
    tirx.BitwiseOr: (operator.or_, operator.or_),
    tirx.BitwiseXor: (operator.xor, operator.xor),
}


def binary(kind: type, a: Expr | int, b: Expr | int) -> Expr:
    a, b = nodes.integer(a), nodes.integer(b)
    stock, meaning = _OPERATORS[kind]
    x, y, dtype = value_of(a), value_of(b), nodes.dtype_of(a)
    is_float = "float" in dtype
    if not is_float and (x is not None or y is not None):
        if kind in DIVISIONS and y == 0:
            return constant(0, dtype)
        if kind in SHIFTS and y is not None and not 0 <= y < 8 * nodes.itemsize(dtype):
            keeps_sign = kind is tirx.RShift and dtype.startswith("int")
            last = constant(8 * nodes.itemsize(dtype) - 1, dtype)
            return binary(kind, a, last) if keeps_sign else constant(0, dtype)
    if (not is_float and (x is None or y is None)) or dtype != nodes.dtype_of(b):
        return stock(a, b)
    # TVM folds no 16-bit floats, and its printed text must read back as it was.
    if x is not None and y is not None and dtype not in nodes.HALF_TYPES:
        with np.errstate(all="ignore"):
            return constant(meaning(x, y), "bool" if kind in COMPARISONS else dtype)
    if y == 0 and kind is tirx.Div:
        # The same for every dividend, and TVM can print it.
        return tirx.Mul(a, constant(math.copysign(math.inf, y), dtype))
    if y == 1 and kind in (tirx.Mul, tirx.Div):
        return a
    return b if x == 1 and kind is tirx.Mul else kind(a, b)


BINARY: dict[type, Callable[[Expr, Expr], Expr]] = {
    kind: functools.partial(binary, kind) for kind in _OPERATORS
}
