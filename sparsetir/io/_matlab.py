"""Reads MATLAB's files through SciPy."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from sparsetir.io._arrays import reporting_damage
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._npz import from_arrays

# As in the SuiteSparse collection, and in graph benchmarks that store labels too.
_USUAL_NAMES = {"Problem.A", "network", "Network", "adj"}
_MATRIX, _COMPRESSED, _NUMBERS = 14, 15, (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18)


def read_matlab(stream: BinaryIO, variable: str | None) -> scipy.sparse.csr_array:
    with reporting_damage("the MATLAB file"):
        if (version := scipy.io.matlab.matfile_version(stream)[0]) == 2:
            raise FileFault("MATLAB's format 7.3 is not supported; save the matrix with -v7")
        if version == 1:
            content = memoryview(stream.read())
            _check_tags(content[128:], "<" if content[126:128] == b"IM" else ">")
        found = dict(_matrices(scipy.io.loadmat(stream)))
    sparse = [name for name, matrix in found.items() if scipy.sparse.issparse(matrix)]
    likely = [name for name in sparse if name in _USUAL_NAMES] or sparse or list(found)
    chosen = likely if variable is None else [name for name in found if name == variable]
    if len(chosen) != 1:
        raise FileFault(f"the matrices are {quote(', '.join(found))}; name one as variable=")
    matrix = found[chosen[0]]
    if not scipy.sparse.issparse(matrix) or matrix.format != "csc":
        matrix = scipy.sparse.csc_array(matrix)
    parts = ("format", "shape", "data", "indices", "indptr")
    return from_arrays({name: np.asarray(getattr(matrix, name)) for name in parts})


def _check_tags(elements: memoryview, order: str) -> None:
    """SciPy crashes on an element of unknown type. Compressed ones have a checksum."""
    while len(elements) >= 8:
        kind, size = struct.unpack_from(f"{order}II", elements)
        kind, size = (kind & 0xFFFF, 0) if kind >> 16 else (kind, size)  # Small data is in its tag.
        if kind == _MATRIX:
            _check_tags(elements[8 : 8 + size], order)
        elif kind not in (_COMPRESSED, *_NUMBERS):
            raise ValueError(f"an element has the type {kind}")
        elements = elements[8 + size + (0 if kind == _COMPRESSED else -size % 8) :]


def _matrices(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        if getattr(value, "ndim", 0) != 2:
            continue
        if value.dtype.kind in "biufc":
            yield name, value
        elif value.dtype.names and value.size == 1:
            yield from _matrices({f"{name}.{key}": value[key].item() for key in value.dtype.names})
