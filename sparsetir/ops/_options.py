"""Checks the arguments that plans share."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsetir._toolchain.architectures import OLDEST, shared_memory_limit
from sparsetir.backend import target_name
from sparsetir.errors import InputError
from sparsetir.runtime.arrays import numpy_dtype
from sparsetir.runtime.views import view_of

DTYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass(frozen=True)
class Options:
    """What every operator's kernels depend on, besides the operator's own settings."""

    dtype: str
    on_gpu: bool
    deterministic: bool
    # The shared memory that a block may take. Every supported GPU has the default.
    shared_bytes: int = shared_memory_limit(f"sm_{OLDEST}")

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def is_half(self) -> bool:
        return self.dtype != self.accumulator

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    def within(self, arch: str) -> "Options":
        return replace(self, shared_bytes=shared_memory_limit(arch))


def options_of(dtype: Any, target: str, deterministic: bool) -> Options:
    return Options(dtype_name(dtype), target_name(target) != "cpu", bool(deterministic))


def dtype_name(dtype: Any) -> str:
    """Takes a name, or a type of NumPy's or torch's."""
    try:
        name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    except TypeError:
        name = str(dtype)
    return choice(name.removeprefix("torch."), DTYPES, "dtype")


def choice(value: Any, options: Sequence[str], label: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{label} must be one of {', '.join(options)}, not {value!r}")
    return value


def count(value: Any, label: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{label} must be an integer, not {value!r}")
    if not least <= int(value) < 2**31:
        raise InputError(f"{label} must be from {least} to 2^31 - 1, not {value}")
    return int(value)


def shape_of(array: Any, label: str) -> tuple[int, ...]:
    """DLPack does not promise the attribute, and a view takes longer to make."""
    shape = getattr(array, "shape", None)
    return view_of(array, label).shape if shape is None else tuple(shape)


def width_of(array: Any, label: str) -> int:
    """The number of columns of a matrix. A vector has one."""
    shape = shape_of(array, label)
    if len(shape) not in (1, 2):
        raise InputError(f"{label} must be an array with two dimensions, but got shape {shape}")
    return int(shape[1]) if len(shape) == 2 else 1
