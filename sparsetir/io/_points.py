"""Reads point clouds."""

import numbers
import os
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import numpy as np

from sparsetir.errors import InputError
from sparsetir.io._arrays import NPY_MAGIC, ZIP_MAGIC, read_archive, read_npy
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._files import head_of, read_file
from sparsetir.io._ply import read_ply
from sparsetir.io._structure import check_count, first_true
from sparsetir.io._table.layout import Layout
from sparsetir.io._table.options import TableOptions
from sparsetir.io._table.reader import Column
from sparsetir.io._text import chunks_of, lines_of, parse_integer

# By suffix: the data set, and the upper limit of each value that follows x, y and z.
_SCANS = {".pcd.bin": ("nuScenes", (255, np.inf)), ".bin": ("KITTI", (1,))}
_MOST_COLUMNS = 16
_TEXT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".txt", ".csv", ".tsv")


def load_points(
    path: str | os.PathLike[str],
    columns: int | None = None,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    skip_lines: int | None = None,
) -> np.ndarray:
    """Reads `[N, 3]` points from a KITTI or nuScenes `.bin`, `.npy`, `.npz`, PLY or `.xyz` file.

    `columns` is the number of values in a point, for a `.bin` file or an array whose layout
    is otherwise ambiguous. The keywords are for text, as in `load_matrix`. Raises `InputError`,
    with the file and the cause, if the file is missing, damaged or ambiguous.
    """
    if columns is not None and not (isinstance(columns, numbers.Integral) and columns >= 3):
        raise InputError(f"columns must be an integer of at least 3, not {columns!r}")
    options = TableOptions(separator, decimal, skip_lines=skip_lines)
    return read_file(path, partial(_read_points, columns=columns, text=options))


def _read_points(
    name: str, stream: BinaryIO, columns: int | None, text: TableOptions
) -> np.ndarray:
    head, name = head_of(stream), name.lower().removesuffix(".gz")
    if head.startswith(ZIP_MAGIC):
        (array,) = read_archive(stream, _points_array).values()
    elif head.startswith(NPY_MAGIC):
        array = read_npy(stream)
    elif name.endswith(".bin") and not head.startswith((b"ply\n", b"ply\r")):
        array = _read_scan(name, stream.read(), columns)
        columns = array.shape[1]
    elif next(lines_of(stream), (0, ""))[1].strip().lower() == "ply":
        array = read_ply(stream)
    elif name.endswith(_TEXT_SUFFIXES):
        array, text = _read_text(stream, text), TableOptions()
    else:
        raise FileFault("unknown format or damaged header; expected .bin, .npy, .npz, PLY or .xyz")
    text.check_unused("points in plain text")
    points = _from_records(array) if array.dtype.names else _from_rows(array, columns)
    if points.dtype.kind not in "iuf":
        raise FileFault(f"the points are {points.dtype}; expected real numbers")
    return points.astype(np.float32 if np.can_cast(points.dtype, "f4") else np.float64, order="C")


def _points_array(names: list[str]) -> list[str]:
    named = ["xyz"] if "xyz" in names else [it for it in names if it.lower() in ("xyz", "points")]
    if len(named or names) != 1:
        expected = "an array named 'xyz' or 'points', or a single array"
        raise FileFault(f"expected {expected}, found {quote(', '.join(names))}")
    return named or names


def _read_scan(name: str, content: bytes, columns: int | None) -> np.ndarray:
    source, limits = next(scan for suffix, scan in _SCANS.items() if name.endswith(suffix))
    width = 3 + len(limits) if columns is None else int(columns)
    hint = "for another layout, give the number of values in a point as columns="
    if len(content) % (4 * width):
        cause = f"{len(content):,} bytes are not whole points of {width} float32 values"
        raise FileFault(f"{cause}, so the file may be cut short; {hint}")
    rows = np.frombuffer(content, "<f4").reshape(-1, width)
    if columns is not None:
        return rows
    # Read at the wrong width, coordinates land among these values.
    if (at := first_true(~((rows[:, 3:] >= 0) & (rows[:, 3:] <= limits)))) is not None:
        raise FileFault(
            f"the layout is ambiguous: as {source}'s {width} values a point, point "
            f"{at // len(limits)} has {rows[:, 3:].flat[at]}, which is out of range; {hint}"
        )
    return rows


def _read_text(stream: BinaryIO, options: TableOptions) -> np.ndarray:
    line, text = next(lines_of(stream), (0, ""))
    # A .pts file starts with its count.
    has_count = options.skip_lines is None and text.strip().isdigit()
    options = replace(options, nodes="ids", skip_lines=line if has_count else options.skip_lines)
    layout = Layout(stream, options, lambda row: bool(_axes(row)))
    # A table may start further right, or after the unnamed row numbers of pandas and R.
    used = [at for at, field in enumerate(layout.names or layout.rows[0]) if field]
    if len(positions := _axes(layout.names) or used[:3]) < 3:
        raise FileFault(f"expected x, y and z, found {quote(layout.first[1])}", layout.first[0])
    columns = [Column(axis, at, np.float64) for axis, at in zip("xyz", positions, strict=True)]
    points = (table := layout.table(columns)).read(chunks_of(stream, layout.first[0] - 1))
    if has_count:
        count = parse_integer(text.strip(), "count", line)
        check_count(len(points), count, lambda at: table.line_of(at, stream, layout.first[0] - 1))
    return points


def _axes(header: list[str]) -> list[int]:
    names = [name.lower().replace("_", " ").partition(" ")[0] for name in header]
    return [names.index(axis) for axis in "xyz"] if {*"xyz"} <= {*names} else []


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
        raise FileFault(f"the array has shape {array.shape}; expected [N, {columns or '3+'}]")
    rows, width = array.shape
    if columns is None and (rows == 3 < width or width > _MOST_COLUMNS):
        hint = f"save one point in each row, or give columns={width} if that is so already"
        raise FileFault(f"the shape {array.shape} is ambiguous: {hint}")
    return array[:, :3]
