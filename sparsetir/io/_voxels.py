"""Turns points into the sites of a grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsetir.errors import InputError
from sparsetir.io._structure import first_true
from sparsetir.runtime.views import view_of

_LONGEST_EXTENT = 2**31 - 1


def voxelize(
    points: Any, size: float | Sequence[float]
) -> tuple[np.ndarray, tuple[int, ...], np.ndarray]:
    """The voxels that `[N, D]` points occupy, the grid's shape, and each point's voxel.

    The voxels are distinct, sorted int32 rows of `[0, *cell]`, where 0 is the batch index and a
    cell is `floor(point / size)`, shifted so that the grid starts at 0.
    """
    cloud = _checked_points(points)
    with np.errstate(over="ignore", invalid="ignore"):
        cells = np.floor(cloud / _checked_size(size, cloud.shape[1]))
        cells -= cells.min(axis=0, initial=np.inf)
    extents = cells.max(axis=0, initial=0) + 1
    if not (extents <= _LONGEST_EXTENT).all():
        raise InputError(
            f"size {size} is too small for these points: the limit is {_LONGEST_EXTENT:,} "
            "voxels along a dimension"
        )
    sites = np.pad(cells.astype(np.int32), ((0, 0), (1, 0)))
    # Several times faster than np.unique over rows.
    order = np.lexsort(sites.T[:0:-1])
    sites = sites[order]
    is_first = np.diff(sites, axis=0, prepend=-1).any(axis=1)
    voxel_of = np.empty(len(sites), np.int64)
    voxel_of[order] = is_first.cumsum() - 1
    return sites[is_first], tuple(int(extent) for extent in extents), voxel_of


def _checked_points(points: Any) -> np.ndarray:
    if isinstance(points, list | tuple):
        try:
            points = np.array(points, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"points must be rows of numbers: {error}") from None
    view = view_of(points, "points")
    if len(view.shape) != 2 or not 1 <= view.shape[1] <= 3:
        raise InputError(f"points must have shape [N, D] for D = 1, 2 or 3, not {view.shape}")
    if not view.dtype.startswith(("float", "bfloat", "int", "uint")):
        raise InputError(f"points must hold real numbers, but holds {view.dtype}")
    cloud = view.on_host().reshape(view.shape).astype(np.float64)
    row = first_true(np.asarray(~np.isfinite(cloud).all(axis=1)))
    if row is not None:
        raise InputError(f"points[{row}] is {cloud[row].tolist()}, which is not finite")
    return cloud


def _checked_size(size: Any, dimensions: int) -> np.ndarray:
    refusal = InputError(f"size must be a positive number, or {dimensions} of them, not {size!r}")
    try:
        edges = np.broadcast_to(size, (dimensions,))
    except (TypeError, ValueError):
        raise refusal from None
    if edges.dtype.kind not in "iuf" or not (np.isfinite(edges) & (edges > 0)).all():
        raise refusal
    return edges
