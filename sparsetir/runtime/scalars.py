"""Checks a scalar argument, and turns it into a Python number."""

import functools
import operator
from typing import Any

import numpy as np

from sparsetir.errors import InputError
from sparsetir.runtime.signature import Scalar

Number = int | float


def convert(scalar: Scalar, value: Any) -> Number:
    # NumPy's scalars, and arrays of no dimensions.
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if scalar.dtype == "bool":
        if not isinstance(value, int) or value not in (0, 1):
            raise _wrong_type(scalar, "True or False", value)
        return bool(value)
    if "float" in scalar.dtype:
        if not isinstance(value, int | float):
            raise _wrong_type(scalar, "a number", value)
        try:
            return float(value)
        except OverflowError:
            raise InputError(f"{scalar.name} is too large for {scalar.dtype}") from None
    if isinstance(value, bool) or not isinstance(value, int):
        raise _wrong_type(scalar, "an integer", value)
    check_range(scalar, value)
    return operator.index(value)


def check_range(scalar: Scalar, value: int, origin: str = "") -> None:
    least, greatest = _range_of(scalar.dtype)
    least = 0 if scalar.is_size else least
    if not least <= value <= greatest:
        kind = "a size" if scalar.is_size else "a scalar"
        source = f" (from {origin})" if origin else ""
        raise InputError(
            f"{scalar.name} is {value}{source}, but as {kind} of type {scalar.dtype} it must lie "
            f"in {least}..{greatest}"
        )


@functools.cache
def _range_of(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _wrong_type(scalar: Scalar, expected: str, value: Any) -> InputError:
    actual = repr(value) if isinstance(value, int | float) else f"of type {type(value).__name__}"
    return InputError(f"{scalar.name} must be {expected} ({scalar.dtype}), but is {actual}")
