"""Where a variable stands on its axis."""

import functools

from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Expr
from sparsetir.ir import Axis
from sparsetir.transform.lower_iter.row_search import RowSearches
from sparsetir.transform.lower_iter.structure import Structure, flat_path


class Place:
    """A position of ``axis``, counted from the first one under ``parent``."""

    def __init__(self, axis: Axis, parent: "Place | None", position: Expr) -> None:
        self.axis, self._parent, self._position = axis, parent, position

    @property
    def parent(self) -> "Place | None":
        return self._parent

    @property
    def position(self) -> Expr:
        return self._position

    @property
    def shortcut(self) -> tuple[Expr, ...] | None:
        """A path that needs none of the ancestors' positions."""
        return None

    @property
    def path(self) -> tuple[Expr, ...]:
        return self.shortcut or (*path_of(self.parent), self.position)

    def coordinate(self, structure: Structure) -> Expr:
        return structure.coordinate(self.axis, self.path) if self.axis.is_sparse else self.position

    def offset(self, structure: Structure) -> Expr:
        """The position, counted over the whole axis."""
        if self.shortcut:
            return self.shortcut[-1]
        return first_offset(self.axis, self.parent, structure) + self.position


def path_of(place: Place | None) -> tuple[Expr, ...]:
    return () if place is None else place.path


def first_offset(axis: Axis, parent: Place | None, structure: Structure) -> Expr:
    """The offset of the first position of ``axis`` under ``parent``."""
    if parent is None:
        return nodes.integer(0)
    if axis.is_variable:
        return structure.start(axis, parent.path)
    return parent.offset(structure) * axis.nnz_cols


class NamedPlace(Place):
    """A ``T.position``: ``position`` counts over the whole axis."""

    @property
    def shortcut(self) -> tuple[Expr, ...] | None:
        return flat_path(self.axis, self.position)


class FusedPlace(Place):
    """A member of a fused loop. It is worked out on demand, as it may cost a row search.

    ``source`` is the loop's offset for the last member, and the next member for the others.
    """

    def __init__(self, axis: Axis, source: "Expr | FusedPlace", searches: RowSearches) -> None:
        self.axis, self._source, self._searches = axis, source, searches
        self._parent = None

    def hang_from(self, parent: Place | None) -> None:
        self._parent = parent

    @functools.cached_property
    def _offset(self) -> Expr:
        child = self._source
        if not isinstance(child, FusedPlace):
            return child
        if child.axis.is_variable:
            return self._searches.parent_offset(child.axis, child._offset)
        return child._offset // child.axis.nnz_cols

    def offset(self, structure: Structure) -> Expr:
        return self._offset

    @property
    def shortcut(self) -> tuple[Expr, ...] | None:
        return flat_path(self.axis, self._offset) if self.axis.is_variable else None

    @property
    def position(self) -> Expr:
        if self.parent is None:
            return self._offset
        if not self.axis.is_variable:
            return self._offset % self.axis.nnz_cols
        return self._offset - self._searches.structure.start(self.axis, self.parent.path)
