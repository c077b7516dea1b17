"""Fills padded arrays a chunk at a time, so that a conversion needs little beside its result."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsetir.errors import InputError
from sparsetir.runtime.arrays import freeze, unfrozen

CHUNK = 1 << 18
_SLOTS_ALWAYS_ALLOWED = 1 << 24
_MOST_SLOTS_PER_ENTRY = 32


def chunks(count: int, step: int = CHUNK) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def require_room(slots: int, entries: int, max_slots: int | None, what: str) -> None:
    default = max(_SLOTS_ALWAYS_ALLOWED, _MOST_SLOTS_PER_ENTRY * entries)
    limit = default if max_slots is None else positive(max_slots, "max_slots", 2**63)
    if slots > limit:
        raise InputError(
            f"{what} would pad {entries:,} entries to {slots:,} slots, past the limit of "
            f"{limit:,}; choose another format or smaller sizes, or raise max_slots"
        )


def positive(value: Any, label: str, end: int = 2**31) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not 0 < int(value) < end
    ):
        raise InputError(f"{label} must be a positive integer below {end:,}, not {value!r}")
    return int(value)


def widths_of(values: Sequence[int], label: str, rising: bool = True) -> list[int]:
    if not hasattr(values, "__len__") or not len(values):
        raise InputError(f"{label} must list at least one size, but is {values!r}")
    widths = [positive(value, f"each of {label}") for value in values]
    if rising and sorted(set(widths)) != widths:
        raise InputError(f"{label} must rise, but is {widths}")
    return widths


def taken(array: np.ndarray, positions: np.ndarray, missing: int = 0) -> np.ndarray:
    """``array[positions]``, frozen, with ``missing`` where a position is negative."""
    result = unfrozen(positions.shape, array.dtype)
    flat, source = result.reshape(-1), positions.reshape(-1)
    for part in chunks(source.size):
        if array.size:
            np.take(array, source[part], out=flat[part], mode="clip")
        flat[part][source[part] < 0] = missing
    return freeze(result)


@dataclass(frozen=True)
class Runs:
    """Stretches of consecutive positions, each with the id of its row."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_rows(cls, indptr: np.ndarray) -> "Runs":
        """The rows that are not empty."""
        rows = np.flatnonzero(indptr[1:] != indptr[:-1]).astype(indptr.dtype)
        starts = indptr[rows]
        return cls(rows, starts, np.diff(starts, append=indptr[-1:]))

    def __len__(self) -> int:
        return self.rows.size

    def where(self, chosen: np.ndarray) -> "Runs":
        return Runs(self.rows[chosen], self.starts[chosen], self.lengths[chosen])

    def by_bucket(self, widths: Sequence[int]) -> Iterator["Runs"]:
        """Each run goes to the first bucket that holds it, or else to the last."""
        for k, width in enumerate(widths):
            fits = (self.lengths <= width) | (k == len(widths) - 1)
            yield self.where(fits & (self.lengths > (widths[k - 1] if k else 0)))

    def count_cut(self, width: int) -> int:
        return int(((self.lengths - 1) // width + 1).sum(dtype=np.int64))

    def cut(self, width: int) -> "Runs":
        """With no run longer than ``width``."""
        counts = (self.lengths - 1) // width + 1
        if not len(self) or counts.max() == 1:
            return self
        before = (np.cumsum(counts) - counts).astype(counts.dtype)
        offsets = (np.arange(counts.sum(), dtype=counts.dtype) - before.repeat(counts)) * width
        lengths = np.minimum(self.lengths.repeat(counts) - offsets, width)
        return Runs(self.rows.repeat(counts), self.starts.repeat(counts) + offsets, lengths)

    def padded(self, width: int, through: np.ndarray | None = None) -> np.ndarray:
        """The runs' positions, one run to a row, with -1 as padding. Frozen.

        With ``through``, what that array holds at the positions.
        """
        result = unfrozen((len(self), width), self.starts.dtype)
        for columns in chunks(width):
            steps = np.arange(columns.start, columns.stop, dtype=self.starts.dtype)
            for part in chunks(len(self), max(CHUNK // width, 1)):
                positions = self.starts[part, None] + steps
                positions = positions if through is None else through.take(positions, mode="clip")
                result[part, columns] = np.where(steps < self.lengths[part, None], positions, -1)
        return freeze(result)

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """An indptr over the runs, and their positions one after another."""
        indptr = np.zeros(len(self) + 1, self.starts.dtype)
        np.cumsum(self.lengths, out=indptr[1:])
        positions = (self.starts - indptr[:-1]).repeat(self.lengths)
        for part in chunks(positions.size):
            positions[part] += np.arange(part.start, part.stop, dtype=positions.dtype)
        return indptr, positions


def plain(array: np.ndarray) -> np.ndarray:
    """As the converters return it: int32, and the caller's to change."""
    return np.array(array, np.int32)


def mask_of(source: np.ndarray) -> np.ndarray:
    return (source >= 0).astype(np.int32)
