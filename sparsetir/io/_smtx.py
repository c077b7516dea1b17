"""Reads the `.smtx` patterns of the Deep Learning Matrix Collection."""

from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import check_indices, check_indptr
from sparsetir.io._text import TextReader, parse_integer


def read_smtx(stream: BinaryIO) -> scipy.sparse.csr_array:
    with TextReader(stream) as reader:
        rows, cols, entries = _read_sizes(reader)
        indptr = reader.read_integers("indptr", rows + 1)
        check_indptr(indptr, rows, entries, reader.line)
        indices = reader.read_integers("indices", entries)
        check_indices("indices", indices, cols, reader.line)
        if (extra := reader.next_line()) is not None:
            raise FileFault(f"expected the end of the file, found {quote(extra)}", reader.line)
    return scipy.sparse.csr_array((np.ones(entries), indices, indptr), shape=(rows, cols))


def _read_sizes(reader: TextReader) -> tuple[int, int, int]:
    text = reader.next_line() or ""
    words = text.split("," if "," in text else None)
    if len(words) != 3:
        raise FileFault(f"expected 'rows, columns, entries', found {quote(text)}", reader.line or 1)
    rows, cols, entries = (parse_integer(word.strip(), "size", reader.line) for word in words)
    check_size(rows, cols, entries, reader.line)
    return rows, cols, entries
