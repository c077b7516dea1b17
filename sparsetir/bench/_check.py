"""Compares a float32 result with a float64 reference."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Reference:
    """The right result, and how far each element may be from it."""

    values: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def of_sums(cls, values: np.ndarray, magnitudes: np.ndarray, terms: np.ndarray) -> Self:
        """For float32 sums of `terms` products whose absolute values add up to `magnitudes`.

        Up to 64 terms this covers the worst case of any summation order. Beyond, it grows with
        the square root, as rounding errors do on operands of random sign; the worst case
        would let a long row pass with nearly any value.
        """
        float32 = np.finfo(np.float32)
        underflow = terms * float(float32.tiny)
        return cls(values, 4 * float(float32.eps) * np.sqrt(terms) * magnitudes + underflow)

    def mismatch(self, result: np.ndarray) -> str | None:
        """What is wrong with a result, or None if it is right."""
        if result.shape != self.values.shape:
            return f"the result has shape {result.shape}; expected {self.values.shape}"
        if result.dtype != np.float32:
            return f"the result is {result.dtype}; expected float32"
        # Negated so that a NaN counts as wrong.
        wrong = ~(np.abs(result - self.values) <= self.tolerance)
        if not wrong.any():
            return None
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        return (
            f"{wrong.sum():,} of {wrong.size:,} values are wrong; {list(map(int, at))} is "
            f"{result[at]:.9g}, expected {self.values[at]:.9g} within {self.tolerance[at]:.2g}"
        )
