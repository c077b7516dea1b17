"""Runs the body of a kernel as Python on NumPy's scalars, with no parser or compiler."""

import math
from types import SimpleNamespace

import numpy as np

from tests.random_programs.numbers import DTYPES, INTEGERS, ROUNDED_FUNCTIONS, numpy_type


class Guarded:
    """An element that is out of range reads as 0, and takes no store."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return self.array[int(index)] if 0 <= index < len(self.array) else self.array.dtype.type(0)

    def __setitem__(self, index, value):
        if 0 <= index < len(self.array):
            self.array[int(index)] = value


def cast(value, dtype):
    value = np.asarray(value)
    if dtype in INTEGERS and value.dtype.kind not in "iub":
        ends, number = np.iinfo(dtype), float(value)
        return numpy_type(dtype)(
            0 if math.isnan(number) else int(sorted([ends.min, number, ends.max])[1])
        )
    return value.astype(numpy_type(dtype))[()]


def _in_float64(function):
    return lambda *values: cast(function(*map(np.float64, values)), values[0].dtype.name)


def _alike(function):
    return lambda a, b: function(a, type(a)(b))


def _choose(test, a, b):
    return a if test else b


_REAL = {
    **{x: getattr(np, x, None) for names in ROUNDED_FUNCTIONS.values() for x in names.split()},
    **{x: getattr(np, x) for x in ("floor", "ceil", "trunc", "round", "sqrt")},
    "nearbyint": np.rint,
    "pow": np.float_power,
    "erf": math.erf,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, np.longdouble(-x))).astype("float64"),
}
T = SimpleNamespace(
    **{name: _in_float64(function) for name, function in _REAL.items()},
    **{dtype: lambda value, dtype=dtype: cast(value, dtype) for dtype in DTYPES},
    **{name: getattr(np, name) for name in ("abs", "isnan", "isinf", "isfinite")},
    cast=cast,
    if_then_else=_choose,
    Select=_choose,
    max=_alike(np.maximum),
    min=_alike(np.minimum),
    fmod=_alike(np.fmod),
    nextafter=_alike(np.nextafter),
    truncmod=_alike(np.fmod),
    truncdiv=_alike(lambda a, b: (a - np.fmod(a, b)) // b),
    popcount=lambda x: type(x)(np.bitwise_count(x)),
)


def run(body, arrays, count):
    """Runs ``body`` for each ``i`` below ``count``, and changes ``arrays`` in place."""
    names = {name: Guarded(array) for name, array in arrays.items()}
    names |= {"T": T, "n": np.int32(count), "range": lambda *x: map(np.int32, range(*x))}
    code = compile(body, "<kernel>", "exec")
    with np.errstate(all="ignore"):
        for i in range(count):
            exec(code, names | {"i": np.int32(i)})
