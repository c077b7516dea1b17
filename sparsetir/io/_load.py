"""Picks the reader of a matrix file."""

import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._arrays import ZIP_MAGIC
from sparsetir.io._fault import FileFault
from sparsetir.io._files import head_of, read_file
from sparsetir.io._matrix_market import BANNER, read_matrix_market
from sparsetir.io._npz import read_npz
from sparsetir.io._smtx import read_smtx
from sparsetir.io._text import encoding_of

_Reader = Callable[[BinaryIO], scipy.sparse.csr_array]

_READERS: dict[str, _Reader] = {".mtx": read_matrix_market, ".npz": read_npz, ".smtx": read_smtx}
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257


def load_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """Reads a Matrix Market, SciPy `.npz` or `.smtx` file, gzipped or not, as SciPy CSR.

    Raises `InputError`, with the file, the cause and the line where there is one, if the file
    is missing, damaged, ambiguous, complex or too large.
    """
    return read_file(path, _read_matrix)


def _read_matrix(name: str, stream: BinaryIO) -> scipy.sparse.csr_array:
    return _with_narrow_indices(_choose_reader(name, stream)(stream))


def _choose_reader(name: str, stream: BinaryIO) -> _Reader:
    head = head_of(stream)
    if head.startswith(ZIP_MAGIC):
        return read_npz
    if BANNER.match(head.decode(encoding_of(head), errors="replace")):
        return read_matrix_market
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        raise FileFault("this is a tar archive; unpack it and load the matrix inside")
    suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    if suffix not in _READERS:
        raise FileFault("unknown format; expected Matrix Market, SciPy's .npz or .smtx")
    return _READERS[suffix]


def _with_narrow_indices(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Makes the index type depend on the matrix alone, and not on how it was saved."""
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    matrix.indptr = matrix.indptr.astype(index_type, copy=False)
    matrix.indices = matrix.indices.astype(index_type, copy=False)
    return matrix
