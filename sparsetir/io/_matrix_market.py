"""Reads Matrix Market files.

`scipy.io.mmread` is not used: it ignores whatever follows a number, so it reads `1,5` and
`1.5D+03` as 1 and 1.5, and drops a column too many without a word.
"""

import re
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import csr_from_coordinates, first_true
from sparsetir.io._text import Table, TextReader, parse_integer

# Network Repository writes one % where the standard has two.
BANNER = re.compile(r"\s*%%?\s*MatrixMarket\s", re.IGNORECASE)

_EXAMPLE_BANNER = "'%%MatrixMarket matrix coordinate real general'"
_VALUE_TYPES = {
    "real": np.float64,
    "double": np.float64,
    "integer": np.int64,
    "unsigned-integer": np.int64,
    "pattern": None,
}
# What an entry is multiplied by across the diagonal. A real Hermitian matrix is symmetric.
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


@dataclass(frozen=True)
class _Header:
    is_array: bool
    value_type: type | None
    mirror_sign: int
    shape: tuple[int, int]
    entries: int


def read_matrix_market(stream: BinaryIO) -> scipy.sparse.csr_array:
    with TextReader(stream) as reader:
        header = _read_header(reader)
        fields: list[tuple[str, type]] = []
        if not header.is_array:
            fields += [("row", np.int64), ("column", np.int64)]
        if header.value_type:
            fields += [("value", header.value_type)]
        table = reader.read_table(np.dtype(fields), header.entries)

    read_entries = _array_entries if header.is_array else _coordinate_entries
    values, rows, cols = read_entries(header, table)
    if header.mirror_sign:
        mirrored = rows != cols
        values = np.concatenate([values, header.mirror_sign * values[mirrored]])
        rows, cols = np.concatenate([rows, cols[mirrored]]), np.concatenate([cols, rows[mirrored]])
    return csr_from_coordinates(values, rows, cols, header.shape)


def _read_banner(reader: TextReader) -> tuple[str, str, str]:
    text = reader.next_line() or ""
    banner = BANNER.match(text)
    words = text[banner.end() :].lower().split() if banner else []
    if len(words) != 4:
        raise FileFault(
            f"expected a banner such as {_EXAMPLE_BANNER}, found {quote(text)}", reader.line or 1
        )
    kind, layout, field, symmetry = words
    if field == "complex":
        raise FileFault("complex matrices are not supported", reader.line)
    for word, choices in (
        (kind, ["matrix"]),
        (layout, ["coordinate", "array"]),
        (field, list(_VALUE_TYPES)),
        (symmetry, list(_MIRROR_SIGNS)),
    ):
        if word not in choices:
            raise FileFault(
                f"the banner has {quote(word)}; expected {' or '.join(choices)}", reader.line
            )
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise FileFault(
            f"'{layout} {symmetry}' needs values, so it cannot be 'pattern'", reader.line
        )
    return layout, field, symmetry


def _read_header(reader: TextReader) -> _Header:
    layout, field, symmetry = _read_banner(reader)
    is_array, mirror_sign = layout == "array", _MIRROR_SIGNS[symmetry]
    names = ["rows", "columns"] if is_array else ["rows", "columns", "entries"]
    text = reader.next_content()
    if text is None:
        raise FileFault("the file is cut short: the line of sizes is missing", reader.line)
    if len(text.split()) != len(names):
        raise FileFault(f"expected '{' '.join(names)}', found {quote(text)}", reader.line)
    rows, cols, *declared = (parse_integer(word, "size", reader.line) for word in text.split())
    if mirror_sign and rows != cols:
        raise FileFault(f"a {symmetry} matrix must be square, not {rows} x {cols}", reader.line)
    if is_array:
        # One triangle: with the diagonal if symmetric, without it if skew-symmetric.
        entries = rows * (rows + mirror_sign) // 2 if mirror_sign else rows * cols
    else:
        [entries] = declared
    check_size(rows, cols, entries, reader.line)
    return _Header(is_array, _VALUE_TYPES[field], mirror_sign, (rows, cols), entries)


def _array_entries(header: _Header, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values = table.records["value"]
    stored = np.flatnonzero(values)
    if header.mirror_sign:
        # The lower triangle by columns is the upper one by rows, transposed.
        cols, rows = np.triu_indices(header.shape[0], k=0 if header.mirror_sign > 0 else 1)
        return values[stored], rows[stored], cols[stored]
    cols, rows = np.divmod(stored, header.shape[0])
    return values[stored], rows, cols


def _coordinate_entries(header: _Header, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    for name, extent in zip(("row", "column"), header.shape, strict=True):
        ids = table.records[name]
        if (at := first_true((ids < 1) | (ids > extent))) is not None:
            hint = "; Matrix Market counts from 1" if ids[at] == 0 else ""
            raise FileFault(f"{name} {ids[at]} is outside 1 to {extent}{hint}", table.line_of(at))
    rows, cols = table.records["row"] - 1, table.records["column"] - 1
    values = table.records["value"] if header.value_type else np.ones(len(rows))
    if header.mirror_sign:
        _check_no_entry_has_its_mirror(rows, cols, header.shape[0], table)
    if header.mirror_sign < 0 and (at := first_true((rows == cols) & (values != 0))) is not None:
        raise FileFault(
            f"a skew-symmetric matrix has a zero diagonal, but this entry is {values[at]}",
            table.line_of(at),
        )
    return values, rows, cols


def _check_no_entry_has_its_mirror(
    rows: np.ndarray, cols: np.ndarray, size: int, table: Table
) -> None:
    """Such a pair may be one entry written twice or two to be summed, so neither is assumed."""
    upper, lower = rows < cols, rows > cols
    if not (upper.any() and lower.any()):
        return
    keys = np.maximum(rows, cols) * size + np.minimum(rows, cols)
    if (at := first_true(upper & np.isin(keys, keys[lower]))) is not None:
        mirror = int(np.argmax(lower & (keys == keys[at])))
        raise FileFault(
            f"entry ({rows[at] + 1}, {cols[at] + 1}) mirrors the one on line "
            f"{table.line_of(mirror)}; store one triangle, or declare the matrix 'general'",
            table.line_of(at),
        )
