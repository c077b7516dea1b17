"""An axis, with the sizes and index arrays of one call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """Positions count through all rows of the axis. A root has one row, number 0.

    ``width`` is the length of every row where there is no ``indptr``.
    """

    width: int
    indptr: list[int] | None
    indices: list[int] | None

    def row(self, parent: int) -> range:
        """The positions under a position of the parent."""
        if self.indptr is None:
            return range(parent * self.width, (parent + 1) * self.width)
        return range(self.indptr[parent], self.indptr[parent + 1])

    def coordinates(self, row: range) -> list[int] | range:
        return range(len(row)) if self.indices is None else self.indices[row.start : row.stop]

    def find(self, parent: int, coordinate: int) -> int | None:
        """The first position that holds a coordinate."""
        row = self.row(parent)
        coordinates = self.coordinates(row)
        return row[coordinates.index(coordinate)] if coordinate in coordinates else None
