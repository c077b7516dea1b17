"""Picks the reader of a matrix file."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._arrays import ZIP_MAGIC
from sparsetir.io._edges import EdgeOptions, read_edge_list
from sparsetir.io._fault import FileFault
from sparsetir.io._files import head_of, read_file
from sparsetir.io._matrix_market import BANNER, read_matrix_market
from sparsetir.io._npz import read_npz
from sparsetir.io._smtx import read_smtx
from sparsetir.io._text import encoding_of

_Reader = Callable[[BinaryIO], scipy.sparse.csr_array]

_READERS: dict[str, _Reader] = {".mtx": read_matrix_market, ".npz": read_npz, ".smtx": read_smtx}
# What is recognised only to be refused by name.
_PACKED = {
    "a tar archive": re.compile(rb".{257}ustar(\x00|  \x00)", re.DOTALL),
    "bzip2 data": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz data": re.compile(rb"\xfd7zXZ"),
    "Zstandard data": re.compile(rb"\x28\xb5\x2f\xfd"),
}


def load_matrix(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    columns: Sequence[int | str] | None = None,
    skip_lines: int | None = None,
) -> scipy.sparse.csr_array:
    """Reads Matrix Market, SciPy's `.npz`, `.smtx` or an edge list, gzipped or not, as SciPy CSR.

    An edge list's ids are taken as written, and its matrix is square. The keywords settle what
    an edge list leaves open: its `separator` (`" "` for any spaces and tabs), its `decimal` mark,
    the `columns` of the source, the target and any weight, by name or by position from 0, and
    how many lines to skip at the top.

    Raises `InputError`, with the file, the cause and the line where there is one, if the file
    is missing, damaged, ambiguous, complex or too large.
    """
    options = EdgeOptions(separator, decimal, columns, skip_lines)
    return read_file(path, partial(_read_matrix, options=options))


def _read_matrix(name: str, stream: BinaryIO, options: EdgeOptions) -> scipy.sparse.csr_array:
    reader = _choose_reader(name, stream)
    if reader is None:
        return _with_narrow_indices(read_edge_list(stream, options))
    if given := [key for key, value in vars(options).items() if value is not None]:
        raise FileFault(f"{given[0]}= is for edge lists, and this file is not one")
    return _with_narrow_indices(reader(stream))


def _choose_reader(name: str, stream: BinaryIO) -> _Reader | None:
    """None for an edge list, which has neither a mark nor a suffix of its own."""
    head = head_of(stream)
    if head.startswith(ZIP_MAGIC):
        return read_npz
    if BANNER.match(head.decode(encoding_of(head), errors="replace")):
        return read_matrix_market
    for kind, magic in _PACKED.items():
        if magic.match(head):
            raise FileFault(f"this is {kind}; unpack it and load the matrix inside")
    return _READERS.get(os.path.splitext(name.lower().removesuffix(".gz"))[1])


def _with_narrow_indices(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Makes the index type depend on the matrix alone, and not on how it was saved."""
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    matrix.indptr = matrix.indptr.astype(index_type, copy=False)
    matrix.indices = matrix.indices.astype(index_type, copy=False)
    return matrix
