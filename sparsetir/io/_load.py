"""Picks the reader of a matrix file."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._arrays import ZIP_MAGIC
from sparsetir.io._edges import Graph, read_edge_list
from sparsetir.io._fault import FileFault
from sparsetir.io._files import head_of, read_file
from sparsetir.io._matlab import read_matlab
from sparsetir.io._matrix_market import BANNER, read_matrix_market
from sparsetir.io._npz import read_npz
from sparsetir.io._smtx import read_smtx
from sparsetir.io._table.options import TableOptions
from sparsetir.io._text import lines_of

# What is recognised only to be refused by name.
_PACKED = {
    "a tar archive": rb"(?s).{257}ustar(\x00|  \x00)",
    "bzip2 data": rb"BZh[1-9]1AY&SY",
    "xz data": rb"\xfd7zXZ",
    "Zstandard data": rb"\x28\xb5\x2f\xfd",
}


def load_matrix(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    columns: Sequence[int | str] | None = None,
    skip_lines: int | None = None,
    nodes: str | None = None,
    variable: str | None = None,
) -> scipy.sparse.csr_array:
    """Reads Matrix Market, `.npz`, `.mat`, `.smtx` or an edge list, gzipped or not, as SciPy CSR.

    The keywords settle what an edge list leaves open: its `separator` (`" "` for any spaces and
    tabs), its `decimal` mark, the `columns` of the source, the target and any weight, by name or
    by position from 0, how many lines to skip at the top, and whether its `nodes` are `"ids"`,
    taken as written, or `"names"`, numbered as they appear. `variable` is for a `.mat` file.

    Raises `InputError`, with the file, the cause and the line where there is one, if the file
    is missing, damaged, ambiguous, complex or too large.
    """
    options = TableOptions(separator, decimal, columns, skip_lines, nodes)
    return load_graph(path, variable=variable, **vars(options))[0]


def load_graph(path: str | os.PathLike[str], *, variable: str | None = None, **table: Any) -> Graph:
    """`load_matrix`'s result for the same arguments, and each row's name, or None for ids."""
    return read_file(path, partial(_read_graph, options=TableOptions(**table), variable=variable))


def _read_graph(name: str, stream: BinaryIO, options: TableOptions, variable: str | None) -> Graph:
    head, suffix = head_of(stream), os.path.splitext(name.lower().removesuffix(".gz"))[1]
    for kind, magic in _PACKED.items():
        if re.match(magic, head):
            raise FileFault(f"this is {kind}; unpack it and load the matrix inside")
    is_matlab = re.match(rb"MATLAB \S+ MAT-file", head) or (suffix == ".mat" and b"\0" in head[:4])
    if variable is not None and not is_matlab:
        raise FileFault("variable= is for MATLAB's files, and this file is of another format")
    names = None
    if is_matlab:
        matrix = read_matlab(stream, variable)
    elif head.startswith(ZIP_MAGIC):
        matrix = read_npz(stream)
    elif BANNER.match(next(lines_of(stream), (0, ""))[1]):
        matrix = read_matrix_market(stream)
    elif suffix in (".npz", ".smtx"):
        matrix = read_npz(stream) if suffix == ".npz" else read_smtx(stream)
    else:
        matrix, names = read_edge_list(stream, options, may_have_sizes=suffix == ".mtx")
        options = TableOptions()
    options.check_unused("edge lists")
    # The index type depends on the matrix alone, and not on how it was saved.
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    matrix.indptr = matrix.indptr.astype(index_type, copy=False)
    matrix.indices = matrix.indices.astype(index_type, copy=False)
    return matrix, names
