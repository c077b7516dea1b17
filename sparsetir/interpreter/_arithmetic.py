"""Operators and intrinsics on NumPy scalars, which round and wrap as their type does."""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from sparsetir.errors import ProgramError


def numpy_type(dtype: str) -> Any:
    try:
        return np.dtype(getattr(ml_dtypes, dtype, dtype)).type
    except TypeError:
        raise ProgramError(f"the interpreter has no values of type {dtype}") from None


def undefined(count: int, dtype: str) -> np.ndarray:
    """New storage, filled so that a read before the first write shows in the result."""
    kind = numpy_type(dtype)
    if issubclass(kind, np.integer):
        return np.full(count, np.iinfo(kind).max // 3, kind)
    return np.full(count, np.nan).astype(kind)


def convert(value: Any, kind: Any) -> Any:
    """NumPy's cast, which is undefined for a float beyond an integer type."""
    if not issubclass(kind, np.integer) or isinstance(value, np.integer | np.bool_):
        return value.astype(kind)
    ends = np.iinfo(kind)
    return kind(0 if value != value else int(min(max(float(value), ends.min), ends.max)))


def _divide(a: Any, b: Any) -> Any:
    """C's division, which rounds integers towards zero."""
    return (a - np.fmod(a, b)) // b if isinstance(a, np.integer) else a / b


OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: _divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: lambda a, b: a if a < b or a != a else b,
    tirx.Max: lambda a, b: a if a > b or a != a else b,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}

_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 fabs floor fmod hypot "
    "isfinite isinf isnan log log10 log1p log2 sin sinh sqrt tan tanh trunc"
)

# These take float64, and their result is rounded to the call's type.
REAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "erf": math.erf,
    "exp10": lambda x: np.pow(10.0, x),
    "fma": lambda a, b, c: a * b + c,
    "ldexp": lambda x, exponent: np.ldexp(x, int(exponent)),
    "nearbyint": np.rint,
    # np.pow takes a power of 0.5 for a square root, which is NaN at -inf.
    "pow": np.float_power,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _bits(value: Any) -> int:
    return int(value) % (1 << 8 * value.itemsize)


# These depend on the representation, and take their arguments as they are.
EXACT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "clz": lambda x: 8 * x.itemsize - _bits(x).bit_length(),
    "likely": lambda x: x,
    "nextafter": np.nextafter,
    "popcount": lambda x: _bits(x).bit_count(),
}
