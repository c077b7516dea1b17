"""Reads the archives of `scipy.sparse.save_npz`, and those of graph benchmarks.

`scipy.sparse.load_npz` is not used: it truncates fractional indices, drops the entries past
the end of indptr and lets through indices that later crash SciPy's native code.
"""

import re
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._arrays import read_archive, reporting_damage, take
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import check_indices, check_indptr, csr_from_coordinates

_ADJACENCY = re.compile(r"^adj(_matrix)?[._](?=(data|indices|indptr|shape)$)")


def read_npz(stream: BinaryIO) -> scipy.sparse.csr_array:
    stored = read_archive(stream, _matrix_arrays)
    arrays = {_ADJACENCY.sub("", name): array for name, array in stored.items()}
    return from_arrays({"format": np.array("csr")} | arrays)


def from_arrays(arrays: dict[str, np.ndarray]) -> scipy.sparse.csr_array:
    """The matrix whose parts these are, under the names that `save_npz` gives them."""
    layout = take(arrays, "format", "SU", ndim=0).item()
    layout = layout.decode(errors="replace") if isinstance(layout, bytes) else layout
    if layout not in ("csr", "csc", "bsr", "coo", "dia"):
        raise FileFault(f"the format is {quote(layout)}; expected csr, csc, bsr, coo or dia")
    if len(shape := tuple(take(arrays, "shape", "iu", ndim=1).tolist())) != 2:
        raise FileFault(f"the array is {len(shape)}-dimensional; expected a matrix")
    values = take(arrays, "data", "biuf", ndim={"bsr": 3, "dia": 2}.get(layout, 1))
    if values.dtype == np.float16:  # SciPy's conversions lack it.
        values = values.astype(np.float32)
    check_size(shape[0], shape[1], values.size)

    def one_per_value(name: str) -> np.ndarray:
        if len(array := take(arrays, name, "iu", ndim=1)) != len(values):
            raise FileFault(f"{name} has {len(array)} items, but data has {len(values)}")
        return array

    with reporting_damage("the matrix"):
        if layout == "coo":
            if "coords" in arrays:
                arrays["row"], arrays["col"] = take(arrays, "coords", "iu", ndim=2)
            for name, extent in zip(("row", "col"), shape, strict=True):
                check_indices(name, one_per_value(name), extent)
            return csr_from_coordinates(values, arrays["row"], arrays["col"], shape)
        if layout == "dia":
            # A diagonal outside the matrix is legal, but SciPy would wrap its offset to 32 bits.
            offsets = one_per_value("offsets")
            inside = (offsets > -shape[0]) & (offsets < shape[1])
            return scipy.sparse.dia_array((values[inside], offsets[inside]), shape=shape).tocsr()
        groups, extent = shape[::-1] if layout == "csc" else shape
        height, width = values.shape[1:] or (1, 1)
        if not (height and width) or groups % height or extent % width:
            raise FileFault(f"blocks of {height} x {width} do not tile {groups} x {extent}")
        indptr, indices = take(arrays, "indptr", "iu", ndim=1), one_per_value("indices")
        check_indptr(indptr, groups // height, len(indices))
        check_indices("indices", indices, extent // width)
        container = getattr(scipy.sparse, f"{layout}_array")
        return container((values, indices, indptr), shape=shape).tocsr()


def _matrix_arrays(names: list[str]) -> set[str]:
    if "format" in names:
        return {"format", "shape", "data", "indptr", "indices", "row", "col", "coords", "offsets"}
    if not (parts := set(filter(_ADJACENCY.match, names))):
        raise FileFault(f"not written by scipy.sparse.save_npz: it holds {quote(', '.join(names))}")
    return parts
