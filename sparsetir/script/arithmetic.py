"""The operators and functions of a kernel: which type each computes in, and the node it makes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.script import tirx as stock

from sparsetir._tvm import nodes
from sparsetir._tvm.constants import constant, limits_of
from sparsetir._tvm.nodes import Expr
from sparsetir._tvm.operators import COMPARISONS, SHIFTS, binary
from sparsetir.errors import ProgramError
from sparsetir.script import state

_BITWISE = (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
# A larger power is a call.
_MOST_FACTORS = 8
_OF_REALS = {
    1: "acos acosh asin asinh atan atanh cos cosh erf exp exp10 exp2 fabs log log10 log1p log2 "
    "rsqrt sigmoid sin sinh sqrt tan tanh",
    2: "atan2 copysign fmod hypot nextafter pow",
    3: "fma",
}


def is_number(value: object) -> bool:
    """Whether ``value`` is a Python number or an expression of one lane."""
    if isinstance(value, Expr):
        return nodes.is_scalar(value) and "x" not in nodes.dtype_of(value)
    return isinstance(value, int | float | np.integer | np.floating)


def literal_type() -> str:
    """The type of a float that no operand gives one: float64 in a kernel that has any."""
    values = state.current().visible().values() if state.is_parsing() else ()
    typed = (v for v in values if isinstance(v, Expr) and (is_number(v) or nodes.is_buffer(v)))
    return "float64" if any(nodes.dtype_of(value) == "float64" for value in typed) else "float32"


def converted(value: Any, dtype: str) -> Expr:
    if isinstance(value, Expr):
        return nodes.cast(value, dtype)
    return constant(value.item() if isinstance(value, np.generic) else value, dtype)


def common_type(values: Sequence[Any], real: bool = False) -> str:
    dtypes = {nodes.dtype_of(value) for value in values if isinstance(value, Expr)}
    literals = [value for value in values if not isinstance(value, Expr)]
    has_fraction = any(isinstance(value, float | np.floating) for value in literals)
    if floats := {dtype for dtype in dtypes if "float" in dtype}:
        if len(floats) > 1 or has_fraction:
            floats = floats - set(nodes.HALF_TYPES) | {"float32"}
        return max(floats, key=nodes.itemsize)
    if real or has_fraction:
        return literal_type()
    if dtypes <= {"bool"} and all(isinstance(value, bool) for value in literals):
        return "bool"
    if "uint64" in dtypes or any(value >= 2**63 for value in literals):
        return "uint64"
    ends = [*(end for dtype in dtypes for end in limits_of(dtype)), *literals]
    widths = (32, 64) if literals else (8, 16, 32, 64)
    kinds = [f"{sign}int{bits}" for bits in widths for sign in ("", "u")]
    holding = (k for k in kinds if all(limits_of(k)[0] <= end <= limits_of(k)[1] for end in ends))
    may_be_unsigned = "uint32" in dtypes and max(literals, default=0) < 2**31
    return next((k for k in holding if k != "uint32" or may_be_unsigned), "int64")


def alike(*values: Any, real: bool = False) -> list[Expr]:
    dtype = common_type(values, real)
    return [converted(value, dtype) for value in values]


def apply(kind: type, a: Any, b: Any) -> Expr:
    """An operator, on operands of any types."""
    if kind in SHIFTS and isinstance(a, Expr) and nodes.is_integer(a) and isinstance(b, int):
        return binary(kind, a, constant(min(b % 2**64, 64), nodes.dtype_of(a)))
    a, b = alike(a, b)
    dtype = nodes.dtype_of(a)
    if dtype == "bool" and kind not in _BITWISE:
        a, b = nodes.cast(a, "int32"), nodes.cast(b, "int32")
    if "float" in dtype and kind in (*_BITWISE, *SHIFTS):
        raise ProgramError(f"bit operations take integers, but this one is given {dtype}")
    if "float" in dtype and kind in (tirx.FloorDiv, tirx.FloorMod):
        return _floored(a, b)[kind is tirx.FloorMod]
    if "float" in dtype and kind is tirx.Mod:
        return _call("fmod", [a, b])
    # A comparison of constants stays one, as in TVM, so that printed text reads back.
    return kind(a, b) if kind in COMPARISONS else binary(kind, a, b)


def _floored(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's quotient and remainder of floats."""
    rest, zero = _call("fmod", [a, b]), constant(0, nodes.dtype_of(a))
    crosses = tirx.Select(tirx.LT(b, zero), tirx.GT(rest, zero), tirx.LT(rest, zero))
    whole = _call("nearbyint", [binary(tirx.Div, binary(tirx.Sub, a, rest), b)])
    quotient = tirx.Sub(whole, nodes.cast(crosses, nodes.dtype_of(a)))
    return (
        tirx.Select(tirx.EQ(b, zero), binary(tirx.Div, a, b), quotient),
        tirx.Select(crosses, tirx.Add(rest, b), rest),
    )


def divide(a: Any, b: Any) -> Expr:
    return binary(tirx.Div, *alike(a, b, real=True))


def negate(value: Expr) -> Expr:
    if nodes.dtype_of(value).startswith("uint"):
        return binary(tirx.Sub, constant(0, nodes.dtype_of(value)), value)
    value = nodes.cast(value, "int32") if nodes.dtype_of(value) == "bool" else value
    return binary(tirx.Mul, value, constant(-1, nodes.dtype_of(value)))


def power(base: Any, exponent: Any) -> Expr:
    is_whole = isinstance(exponent, int) and isinstance(base, Expr)
    if is_whole and 0 <= exponent <= (64 if nodes.is_integer(base) else _MOST_FACTORS):
        one = constant(1, nodes.dtype_of(base))
        return functools.reduce(functools.partial(apply, tirx.Mul), [base] * exponent, one)
    return _call("pow", alike(base, exponent, real=True))


def _call(name: str, arguments: list[Expr]) -> Expr:
    return ir.Call(_operation(name, len(arguments)), arguments, ret_ty=arguments[0].ty)


@functools.cache
def _operation(name: str, count: int) -> Any:
    return getattr(stock, name)(*[nodes.Var("x", "float32")] * count).op


def _real_function(name: str) -> Callable[..., Expr]:
    return lambda *values: _call(name, alike(*values, real=True))


def _rounding(name: str) -> Callable[[Any], Expr]:
    def function(value: Any) -> Expr:
        (value,) = alike(value)
        return _call(name, [value]) if "float" in nodes.dtype_of(value) else value

    return function


def _absolute(value: Any) -> Expr:
    (value,) = alike(value)
    if "float" in nodes.dtype_of(value):
        return _call("fabs", [value])
    if not nodes.dtype_of(value).startswith("int"):
        return value
    zero = constant(0, nodes.dtype_of(value))
    if nodes.as_int(value) is not None:
        return constant(abs(int(value.value)), nodes.dtype_of(value))
    return tirx.Select(value >= zero, value, zero - value)


def _test(name: str) -> Callable[[Any], Expr]:
    """TVM's tests of a float do not take bfloat16."""

    def function(value: Any) -> Expr:
        (value,) = alike(value)
        is_half = nodes.dtype_of(value) in nodes.HALF_TYPES
        return getattr(stock, name)(nodes.cast(value, "float32") if is_half else value)

    return function


def _ceildiv(a: Any, b: Any) -> Expr:
    return apply(tirx.FloorDiv, apply(tirx.Sub, apply(tirx.Add, a, b), 1), b)


# For each function of ``T``: how many operands it takes, and what it makes of them.
_FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{x: (n, _real_function(x)) for n, names in _OF_REALS.items() for x in names.split()},
    **{x: (1, _rounding(x)) for x in ("ceil", "floor", "nearbyint", "round", "trunc")},
    **{x: (1, _test(x)) for x in ("isfinite", "isinf", "isnan")},
    "abs": (1, _absolute),
    "ceildiv": (2, _ceildiv),
    "floordiv": (2, functools.partial(apply, tirx.FloorDiv)),
    "floormod": (2, functools.partial(apply, tirx.FloorMod)),
    "truncdiv": (2, functools.partial(apply, tirx.Div)),
    "truncmod": (2, functools.partial(apply, tirx.Mod)),
    "max": (2, functools.partial(apply, tirx.Max)),
    "min": (2, functools.partial(apply, tirx.Min)),
    "ldexp": (2, lambda x, n: _call("ldexp", [*alike(x, real=True), converted(n, "int32")])),
    "if_then_else": (3, lambda c, a, b: tirx.if_then_else(converted(c, "bool"), *alike(a, b))),
    "Select": (3, lambda c, a, b: tirx.Select(converted(c, "bool"), *alike(a, b))),
}


def function(name: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """``T.name``. Vectors, and whatever else is no plain number, go to ``fallback``."""
    if name not in _FUNCTIONS:
        return fallback
    count, make = _FUNCTIONS[name]

    @functools.wraps(fallback, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == count and all(map(is_number, args)) and set(kwargs) <= {"dtype"}
        return make(*args) if is_plain else fallback(*args, **kwargs)

    return call


def cast(value: Any, dtype: Any) -> Expr:
    """Converts as NumPy does, but a float beyond an integer type gives its nearest end, NaN 0."""
    is_plain = is_number(value) and isinstance(dtype, str) and "x" not in dtype
    return converted(value, dtype) if is_plain else stock.cast(value, dtype)


def builtin(name: str, python: Callable[..., Any]) -> Callable[..., Any]:
    """Python's ``abs``, ``min`` or ``max``, for expressions too."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(map(is_number, args)) or not any(isinstance(x, Expr) for x in args):
            return python(*args, **kwargs)
        count, make = _FUNCTIONS[name]
        return make(*args) if count == 1 else functools.reduce(make, args)

    return call
