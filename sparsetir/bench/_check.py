"""Compares a result with a float64 reference."""

from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np

from sparsetir.bench._exact import beside, dtype_of, widened


@dataclass(frozen=True)
class Reference:
    """The right result, and how far each element may be from it, as arrays or as tensors."""

    values: Any
    tolerance: Any
    dtype: str = "float32"

    @classmethod
    def of_sums(
        cls, values: Any, magnitudes: Any, terms: np.ndarray, dtype: str, rounds_terms: bool = False
    ) -> Self:
        """For float32 sums of `terms` products whose absolute values add up to `magnitudes`.

        Up to 64 terms this covers the worst case of any summation order. Beyond, it grows with
        the square root, as rounding errors do on operands of random sign; the worst case
        would let a long row pass with nearly any value.

        A 16-bit `dtype` may also round the result. `rounds_terms` lets it round each term once,
        as happens between two products on tensor cores.
        """
        float32, counts = np.finfo(np.float32), beside(terms.astype(np.float64), values)
        underflow = counts * float(float32.tiny)
        tolerance = 4 * float(float32.eps) * counts**0.5 * magnitudes + underflow
        if dtype != "float32":
            narrow = ml_dtypes.finfo(dtype)
            rounded = abs(values) + magnitudes if rounds_terms else abs(values)
            tolerance += float(narrow.eps) / 2 * (rounded + tolerance)
            tolerance += float(narrow.smallest_subnormal) * counts**0.5
        return cls(values, tolerance, dtype)

    def mismatch(self, result: Any) -> str | None:
        """What is wrong with a result, or None if it is right."""
        shape, expected = tuple(result.shape), tuple(self.values.shape)
        if shape != expected:
            return f"the result has shape {shape}; expected {expected}"
        if dtype_of(result) != self.dtype:
            return f"the result is {dtype_of(result)}; expected {self.dtype}"
        result = beside(widened(result), self.values)
        # Negated so that a NaN counts as wrong.
        wrong = ~(abs(result - self.values) <= self.tolerance)
        if not wrong.any():
            return None
        wrong = beside(wrong, np.empty(0))
        at = tuple(map(int, np.unravel_index(wrong.argmax(), shape)))
        got, right, within = (float(x[at]) for x in (result, self.values, self.tolerance))
        return (
            f"{wrong.sum():,} of {wrong.size:,} values are wrong; {list(at)} is "
            f"{got:.9g}, expected {right:.9g} within {within:.2g}"
        )
