"""Reads the `.smtx` patterns of the Deep Learning Matrix Collection."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import check_indices, check_indptr
from sparsetir.io._table.reader import Column, load_records
from sparsetir.io._text import LONGEST_LINE, Lines, lines_of, parse_integer


def read_smtx(stream: BinaryIO) -> scipy.sparse.csr_array:
    line, text = next(lines_of(stream), (1, ""))
    if len(words := text.split("," if "," in text else None)) != 3:
        raise FileFault(f"expected 'rows, columns, entries', found {quote(text)}", line)
    rows, cols, entries = (parse_integer(word.strip(), "size", line) for word in words)
    check_size(rows, cols, entries, line)
    lines = lines_of(stream, line, longest=LONGEST_LINE + 32 * max(rows, entries))
    line, indptr = _read_integers(lines, "indptr", rows + 1, line)
    check_indptr(indptr, rows, entries, line)
    line, indices = _read_integers(lines, "indices", entries, line)
    check_indices("indices", indices, cols, line)
    for line, text in lines:
        raise FileFault(f"expected the end of the file, found {quote(text)}", line)
    return scipy.sparse.csr_array((np.ones(entries), indices, indptr), shape=(rows, cols))


def _read_integers(
    lines: Iterator[Lines], name: str, count: int, line: int
) -> tuple[int, np.ndarray]:
    if count == 0:
        return line, np.empty(0, np.int64)
    line, text = next(lines, (line, ""))
    if not text:
        raise FileFault(f"the file is cut short: {name} is missing", line)
    if len(words := text.split()) != count:
        raise FileFault(f"{name} has {len(words)} items; expected {count}", line)
    records = load_records("\n".join(words), [Column(name, 0, np.int64)], 1, None)
    if records is None:
        return line, np.array([parse_integer(word, f"{name} item", line) for word in words])
    return line, records[name]
