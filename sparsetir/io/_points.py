"""Reads point clouds."""

import numbers
import os
from functools import partial
from typing import BinaryIO

import numpy as np

from sparsetir.errors import InputError
from sparsetir.io._arrays import NPY_MAGIC, ZIP_MAGIC, read_archive, read_npy
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._files import head_of, read_file
from sparsetir.io._ply import is_ply, read_ply
from sparsetir.io._structure import first_true

# By suffix: the data set, and the upper limit of each value that follows x, y and z.
_SCANS = {".pcd.bin": ("nuScenes", (255, np.inf)), ".bin": ("KITTI", (1,))}
_MOST_COLUMNS = 16


def load_points(path: str | os.PathLike[str], columns: int | None = None) -> np.ndarray:
    """Reads `[N, 3]` points from a KITTI or nuScenes `.bin`, `.npy`, `.npz` or PLY file.

    `columns` is the number of values in a point, for a `.bin` file or an array whose layout
    is otherwise ambiguous. Raises `InputError`, with the file and the cause, if the file is
    missing, damaged or ambiguous.
    """
    if columns is not None and not (isinstance(columns, numbers.Integral) and columns >= 3):
        raise InputError(f"columns must be an integer of at least 3, not {columns!r}")
    return read_file(path, partial(_read_points, columns=columns))


def _read_points(name: str, stream: BinaryIO, columns: int | None) -> np.ndarray:
    head, name = head_of(stream), name.lower().removesuffix(".gz")
    if head.startswith(ZIP_MAGIC):
        (array,) = read_archive(stream, _points_array).values()
    elif head.startswith(NPY_MAGIC):
        array = read_npy(stream)
    elif is_ply(head):
        array = read_ply(stream)
    elif name.endswith(".bin"):
        array = _read_scan(name, stream.read(), columns)
        columns = array.shape[1]
    else:
        raise FileFault("unknown format or damaged header; expected .bin, .npy, .npz or PLY")
    points = _from_records(array) if array.dtype.names else _from_rows(array, columns)
    if points.dtype.kind not in "iuf":
        raise FileFault(f"the points are {points.dtype}; expected real numbers")
    return np.array(
        points, np.float32 if np.can_cast(points.dtype, "f4") else np.float64, order="C"
    )


def _points_array(names: list[str]) -> list[str]:
    if "xyz" in names:
        return ["xyz"]
    chosen = [name for name in names if name.lower() in ("xyz", "points")] or names
    if len(chosen) != 1:
        raise FileFault(
            "expected an array named 'xyz' or 'points', or a single array, "
            f"found {quote(', '.join(names))}"
        )
    return chosen


def _read_scan(name: str, content: bytes, columns: int | None) -> np.ndarray:
    source, limits = next(scan for suffix, scan in _SCANS.items() if name.endswith(suffix))
    width = 3 + len(limits) if columns is None else int(columns)
    hint = "for another layout, give load_points the number of values in a point as columns="
    if len(content) % (4 * width):
        raise FileFault(
            f"{len(content):,} bytes are not whole points of {width} float32 values, so the file "
            f"may be cut short; {hint}"
        )
    rows = np.frombuffer(content, "<f4").reshape(-1, width)
    if columns is None:
        # Read at the wrong width, coordinates land among these values.
        in_range = (rows[:, 3:] >= 0) & (rows[:, 3:] <= limits)
        row = first_true(np.asarray(~in_range.all(axis=1)))
        if row is not None:
            raise FileFault(
                f"the layout is ambiguous: as {source}'s {width} values a point, point {row} has "
                f"the attributes {rows[row, 3:].tolist()}, which are out of range; {hint}"
            )
    return rows


def _from_records(records: np.ndarray) -> np.ndarray:
    names = records.dtype.names or ()
    fields = []
    for axis in "xyz":
        matches = [name for name in names if name.lower() == axis]
        if len(matches) != 1 or records.dtype[matches[0]].kind not in "iuf":
            raise FileFault(f"expected one number named {axis} among {quote(', '.join(names))}")
        fields.append(records[matches[0]].reshape(-1))
    return np.stack(fields, axis=1)


def _from_rows(array: np.ndarray, columns: int | None) -> np.ndarray:
    if array.ndim != 2 or array.shape[1] < 3 or columns not in (None, array.shape[1]):
        raise FileFault(
            f"the array has shape {array.shape}; expected [N, {columns or '3 or more'}]"
        )
    rows, width = array.shape
    if columns is None and (rows == 3 < width or width > _MOST_COLUMNS):
        raise FileFault(
            f"the shape {array.shape} is ambiguous: save one point in each row, or give "
            f"load_points columns={width} if that is so already"
        )
    return array[:, :3]
