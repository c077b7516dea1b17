"""Reads Matrix Market files.

`scipy.io.mmread` is not used: it ignores whatever follows a number, so it reads `1,5` and
`1.5D+03` as 1 and 1.5, and drops a column too many without a word.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import check_count, csr_from_coordinates, first_true
from sparsetir.io._table.reader import Column, Table
from sparsetir.io._text import chunks_of, lines_of, parse_integer

# Network Repository writes one % where the standard has two.
BANNER = re.compile(r"\s*%%?\s*MatrixMarket\b", re.IGNORECASE)

_Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
_EXAMPLE_BANNER = "'%%MatrixMarket matrix coordinate real general'"
_VALUE_TYPES: dict[str, type | None] = {
    **dict.fromkeys(["real", "double", "float", "single"], np.float64),
    **dict.fromkeys(["integer", "unsigned-integer", "int", "long"], np.int64),
    "pattern": None,
}
# What an entry is multiplied by across the diagonal. A real Hermitian matrix is symmetric.
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def read_matrix_market(stream: BinaryIO) -> scipy.sparse.csr_array:
    lines = lines_of(stream)
    line, text = next(lines)
    layout, field, symmetry = _read_banner(line, text)
    while text.lstrip().startswith("%"):
        line, text = next(lines, (line, ""))
    if not text:
        raise FileFault("the file is cut short: the line of sizes is missing", line)
    shape, entries = _read_sizes(text.partition("%")[0].split(), layout, symmetry, line)
    kinds = {"row": np.int64, "column": np.int64} if layout == "coordinate" else {}
    fields = [*kinds.items(), ("value", _VALUE_TYPES[field])]
    columns = [Column(name, at, kind) for at, (name, kind) in enumerate(fields) if kind]
    table = Table(columns, len(columns))
    records = table.read(chunks_of(stream, line))
    line_of = partial(table.line_of, stream=stream, after=line)
    check_count(len(records), entries, line_of)
    sign = _MIRROR_SIGNS[symmetry]
    if layout == "array":
        return csr_from_coordinates(*_array_entries(records["value"], shape[0], sign), shape, sign)
    return csr_from_coordinates(*_coordinate_entries(records, shape, sign, line_of), shape, sign)


def _read_banner(line: int, text: str) -> tuple[str, str, str]:
    words = BANNER.sub("", text, count=1).lower().split()
    if len(words) != 4:
        raise FileFault(f"expected a banner such as {_EXAMPLE_BANNER}, found {quote(text)}", line)
    kind, layout, field, symmetry = words
    if field == "complex":
        raise FileFault("complex matrices are not supported", line)
    for word, choices in (
        (kind, ["matrix"]),
        (layout, ["coordinate", "array"]),
        (field, list(_VALUE_TYPES)),
        (symmetry, list(_MIRROR_SIGNS)),
    ):
        if word not in choices:
            raise FileFault(f"the banner has {quote(word)}; expected {' or '.join(choices)}", line)
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise FileFault(f"'{layout} {symmetry}' needs values, so it cannot be 'pattern'", line)
    return layout, field, symmetry


def _read_sizes(
    words: list[str], layout: str, symmetry: str, line: int
) -> tuple[tuple[int, int], int]:
    names = ["rows", "columns"] if layout == "array" else ["rows", "columns", "entries"]
    if len(words) != len(names):
        raise FileFault(f"expected '{' '.join(names)}', found {quote(' '.join(words))}", line)
    rows, cols, *declared = (parse_integer(word, "size", line) for word in words)
    if (sign := _MIRROR_SIGNS[symmetry]) and rows != cols:
        raise FileFault(f"a {symmetry} matrix must be square, not {rows} x {cols}", line)
    # An array may hold one triangle: with the diagonal if symmetric, without if skew-symmetric.
    [entries] = declared or [rows * (rows + sign) // 2 if sign else rows * cols]
    check_size(rows, cols, entries, line)
    return (rows, cols), entries


def _array_entries(values: np.ndarray, height: int, sign: int) -> _Entries:
    stored = np.flatnonzero(values)
    if sign:
        # The lower triangle by columns is the upper one by rows, transposed.
        cols, rows = np.triu_indices(height, k=0 if sign > 0 else 1)
        return values[stored], rows[stored], cols[stored]
    cols, rows = np.divmod(stored, height)
    return values[stored], rows, cols


def _coordinate_entries(
    records: np.ndarray, shape: tuple[int, int], sign: int, line_of: Callable[[int], int]
) -> _Entries:
    for name, extent in zip(("row", "column"), shape, strict=True):
        ids = records[name]
        if (at := first_true((ids < 1) | (ids > extent))) is not None:
            hint = "; Matrix Market counts from 1" if ids[at] == 0 else ""
            raise FileFault(f"{name} {ids[at]} is outside 1 to {extent}{hint}", line_of(at))
    rows, cols = records["row"] - 1, records["column"] - 1
    values = records["value"] if "value" in (records.dtype.names or ()) else np.ones(len(rows))
    if sign < 0 and (at := first_true((rows == cols) & (values != 0))) is not None:
        cause = f"a skew-symmetric matrix has a zero diagonal, but this entry is {values[at]}"
        raise FileFault(cause, line_of(at))
    # A mirrored pair may be one entry written twice or two to be summed, so neither is assumed.
    if sign and (upper := rows < cols).any() and (lower := rows > cols).any():
        keys = np.maximum(rows, cols) * shape[0] + np.minimum(rows, cols)
        if (at := first_true(upper & np.isin(keys, keys[lower]))) is not None:
            mirror = line_of(int(np.argmax(lower & (keys == keys[at]))))
            raise FileFault(
                f"entry ({rows[at] + 1}, {cols[at] + 1}) mirrors the one on line {mirror}; "
                "store one triangle, or declare the matrix 'general'",
                line_of(at),
            )
    return values, rows, cols
