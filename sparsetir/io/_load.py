"""Opens a matrix file, picks its reader and names the file in every error."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import BinaryIO, cast

import numpy as np
import scipy.sparse

from sparsetir.errors import InputError
from sparsetir.io._fault import FileFault
from sparsetir.io._matrix_market import BANNER, read_matrix_market
from sparsetir.io._npz import read_npz
from sparsetir.io._smtx import read_smtx
from sparsetir.io._text import encoding_of

_Reader = Callable[[BinaryIO], scipy.sparse.csr_array]

_READERS: dict[str, _Reader] = {".mtx": read_matrix_market, ".npz": read_npz, ".smtx": read_smtx}
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_HEAD_BYTES = 512


def load_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """Reads a Matrix Market, SciPy `.npz` or `.smtx` file, gzipped or not, as SciPy CSR.

    Raises `InputError`, with the file, the cause and the line where there is one, if the file
    is missing, damaged, ambiguous, complex or too large.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a str or a Path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if "\0" in name:
        raise InputError(f"{name!r}: a path cannot hold a null character")
    try:
        with _open(name) as stream:
            return _with_narrow_indices(_choose_reader(name, stream)(stream))
    except FileFault as fault:
        place = name if fault.line is None else f"{name}, line {fault.line}"
        raise InputError(f"{place}: {fault.cause}") from fault.__cause__
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name}: the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from error
    except MemoryError as error:
        raise InputError(f"{name}: the matrix does not fit in the free memory") from error


@contextmanager
def _open(name: str) -> Iterator[BinaryIO]:
    with open(name, "rb") as file:
        stream: BinaryIO = file if file.seekable() else BytesIO(file.read())
        # Browsers unpack a .gz and keep its name, so only the content can tell.
        if _head(stream).startswith(_GZIP_MAGIC):
            with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
                yield cast(BinaryIO, unpacked)
        else:
            yield stream


def _head(stream: BinaryIO) -> bytes:
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return head


def _choose_reader(name: str, stream: BinaryIO) -> _Reader:
    head = _head(stream)
    if not head:
        raise FileFault("the file is empty")
    if head.startswith(_ZIP_MAGIC):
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
