"""One piece of a format, with its arrays."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsetir.errors import InputError
from sparsetir.formats._layout import SLOTS, SOURCE, PieceLayout
from sparsetir.formats._padding import chunks, taken
from sparsetir.runtime.arrays import aligned, freeze, frozen, unfrozen
from sparsetir.runtime.signature import Signature


@dataclass(frozen=True, eq=False)
class Piece:
    """``shape`` is that of its values. ``arrays`` goes by the names of the rule's parameters."""

    layout: PieceLayout
    shape: tuple[int, ...]
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, layout: PieceLayout, shape: tuple[int, ...], **arrays: np.ndarray) -> "Piece":
        return cls(layout, shape, {k: frozen(x, layout.idtype) for k, x in arrays.items()})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def has_repeats(self) -> bool:
        """Whether two entries share a slot of a tile."""
        is_taken = np.zeros(self.size, bool)
        is_taken[self.arrays[SLOTS]] = True
        return int(np.count_nonzero(is_taken)) < self.arrays[SLOTS].size

    def counts(self) -> dict[str, int]:
        """The values of the rule's size parameters."""
        found = {}
        for level in self.layout.levels:
            if level.count and level.indptr:
                found[level.count] = int(self.arrays[level.indptr][-1])
            elif level.count:
                found[level.count] = self.arrays[level.indices or ""].shape[-1]
        return found

    def arguments(self, signature: Signature, suffix: str) -> dict[str, Any]:
        """The arrays and sizes that a kernel takes for the rule whose names end in ``suffix``."""
        flat = {key: array.reshape(-1) for key, array in self.arrays.items()}
        given = {key + suffix: value for key, value in (flat | self.counts()).items()}
        given = {key: value for key, value in given.items() if key in signature.keywords}
        if not given:
            raise InputError(f"{signature.name} was not decomposed by the rule {suffix[1:]!r}")
        for level in self.layout.levels:
            built = signature.levels_by_name.get(level.name + suffix)
            if built and level.kind == "dense_fixed" and level.width not in (None, built.length):
                raise InputError(
                    f"{signature.name} was decomposed with {built.length} as the length of "
                    f"{built.name}, but this matrix has {level.width}"
                )
        slots = signature.keywords.get(SLOTS + suffix)
        if slots is not None and slots.name in signature.distinct and self.has_repeats:
            raise InputError(
                f"the matrix repeats an entry, and {signature.name} needs the repeats apart, "
                "but a tile sums them; sum them first, or choose a format without tiles"
            )
        return given

    def values(self, in_row_order: np.ndarray) -> np.ndarray:
        """The values in their slots. Padding and gaps are 0, and a tile sums repeats."""
        if not self.layout.is_tiled:
            return taken(in_row_order, self.arrays[SOURCE]).reshape(self.shape)
        slots, values = self.arrays[SLOTS], unfrozen(self.shape, in_row_order.dtype)
        is_narrow = in_row_order.dtype.itemsize < 4 and in_row_order.dtype.kind in "fV"
        sums = aligned(self.shape, np.dtype("float32")) if is_narrow else values
        sums[...] = 0
        for part in chunks(slots.size):
            np.add.at(sums.reshape(-1), slots[part], in_row_order[part].astype(sums.dtype))
        if is_narrow:
            with np.errstate(over="ignore"):
                values[...] = sums
        return freeze(values)

    def coordinates(self, slots: np.ndarray, rank: int) -> list[np.ndarray]:
        """Where in the matrix these slots lie."""
        positions = self._positions(slots)
        found = [np.zeros(slots.size, np.int64) for _ in range(rank)]
        for level in self.layout.levels:
            own = positions[level.name]
            own = self.arrays[level.indices].reshape(-1)[own] if level.indices else own
            found[level.dim] += own.astype(np.int64) * level.scale
        return found

    def _positions(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """For each level, the slots' positions, counted over its whole axis."""
        levels, counts = self.layout.levels, self.counts()
        widths = {level.name: level.width or counts.get(level.count or "", 0) for level in levels}
        last = max((k for k, level in enumerate(levels) if level.indptr), default=0)
        positions, rest = {}, slots.astype(np.int64)
        for level in levels[:last:-1]:
            rest, positions[level.name] = np.divmod(rest, max(widths[level.name], 1))
        positions[levels[last].name] = rest
        for level in levels[last + 1 :]:
            if level.parent:
                positions[level.name] += positions[level.parent] * widths[level.name]
        for level in levels[last:0:-1]:
            own = positions[level.name]
            if level.indptr:
                above = np.searchsorted(self.arrays[level.indptr], own, "right") - 1
            else:
                above = own // max(widths[level.name], 1)
            positions[level.parent or ""] = above
        return positions
