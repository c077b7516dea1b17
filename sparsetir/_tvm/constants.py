"""Constants that round, wrap and saturate as values do at run time. TVM's would raise."""

import functools
import math

import ml_dtypes
import numpy as np
from tvm import tirx
from tvm.ir import Expr


@functools.cache
def limits_of(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of its lanes."""
    if dtype.startswith("bool"):
        return 0, 1
    bits = int(dtype.partition("int")[2].partition("x")[0])
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def rounded(value: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(getattr(ml_dtypes, dtype, dtype)))


def constant(value: float, dtype: str) -> Expr:
    """``value`` as a cast to ``dtype`` would give it."""
    if "float" in dtype:
        # An unrounded value prints as it was written. Code generation rounds it.
        fits = abs(value) <= float(ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype)).max)
        return tirx.FloatImm(dtype, float(value) if fits else rounded(value, dtype))
    if dtype == "bool":
        return tirx.IntImm(dtype, int(value != 0))
    least, greatest = limits_of(dtype)
    if isinstance(value, float):
        value = 0 if math.isnan(value) else int(min(max(value, least), greatest))
    return tirx.IntImm(dtype, (int(value) - least) % (greatest - least + 1) + least)


def value_of(node: object) -> float | None:
    """The value that a constant has at run time; None for anything else."""
    if isinstance(node, tirx.FloatImm):
        return rounded(node.value, str(node.ty.dtype))
    return int(node.value) if isinstance(node, tirx.IntImm) else None
