"""Reads the archives of `scipy.sparse.save_npz`.

`scipy.sparse.load_npz` is not used: it truncates fractional indices, drops the entries past
the end of indptr and lets through indices that later crash SciPy's native code.
"""

from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._arrays import read_archive, take
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._structure import check_indices, check_indptr, csr_from_coordinates


def read_npz(stream: BinaryIO) -> scipy.sparse.csr_array:
    arrays = read_archive(stream, _matrix_arrays)
    layout = take(arrays, "format", "SU", ndim=0).item()
    layout = layout.decode(errors="replace") if isinstance(layout, bytes) else layout
    sizes = take(arrays, "shape", "iu", ndim=1).tolist()
    if len(sizes) != 2:
        raise FileFault(f"the array is {len(sizes)}-dimensional; expected a matrix")
    shape = (sizes[0], sizes[1])
    values = take(arrays, "data", "biuf", ndim={"bsr": 3, "dia": 2}.get(layout, 1))
    if values.dtype == np.float16:  # SciPy's conversions lack it.
        values = values.astype(np.float32)
    check_size(*shape, values.size)
    if layout in ("csr", "csc", "bsr"):
        return _from_compressed(layout, arrays, values, shape)
    if layout == "coo":
        return _from_coordinates(arrays, values, shape)
    if layout == "dia":
        return _from_diagonals(arrays, values, shape)
    raise FileFault(f"the format is {quote(layout)}; expected csr, csc, bsr, coo or dia")


def _matrix_arrays(names: list[str]) -> set[str]:
    if "format" not in names:
        raise FileFault(f"not written by scipy.sparse.save_npz: it holds {quote(', '.join(names))}")
    return {"format", "shape", "data", "indptr", "indices", "row", "col", "coords", "offsets"}


def _check_one_per_value(name: str, array: np.ndarray, values: np.ndarray) -> None:
    if len(array) != len(values):
        raise FileFault(f"{name} has {len(array)} items, but data has {len(values)}")


def _from_compressed(
    layout: str, arrays: dict[str, np.ndarray], values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    groups, extent = shape[::-1] if layout == "csc" else shape
    if layout == "bsr":
        height, width = values.shape[1:]
        if not (height and width) or groups % height or extent % width:
            raise FileFault(f"blocks of {height} x {width} do not tile {groups} x {extent}")
        groups, extent = groups // height, extent // width
    indptr, indices = (take(arrays, name, "iu", ndim=1) for name in ("indptr", "indices"))
    _check_one_per_value("indices", indices, values)
    check_indptr(indptr, groups, len(indices))
    check_indices("indices", indices, extent)
    container = getattr(scipy.sparse, f"{layout}_array")
    return container((values, indices, indptr), shape=shape).tocsr()


def _from_coordinates(
    arrays: dict[str, np.ndarray], values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    if "coords" in arrays:
        coordinates = list(take(arrays, "coords", "iu", ndim=2))
        if len(coordinates) != 2:
            raise FileFault(f"coords has {len(coordinates)} axes; expected 2")
    else:
        coordinates = [take(arrays, name, "iu", ndim=1) for name in ("row", "col")]
    for name, ids, extent in zip(("row", "col"), coordinates, shape, strict=True):
        _check_one_per_value(name, ids, values)
        check_indices(name, ids, extent)
    rows, cols = coordinates
    return csr_from_coordinates(values, rows, cols, shape)


def _from_diagonals(
    arrays: dict[str, np.ndarray], values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    offsets = take(arrays, "offsets", "iu", ndim=1)
    _check_one_per_value("offsets", offsets, values)
    if len(np.unique(offsets)) < len(offsets):
        raise FileFault("offsets names a diagonal twice")
    # A diagonal outside the matrix is legal, but SciPy would wrap its offset to 32 bits.
    inside = (offsets > -shape[0]) & (offsets < shape[1])
    return scipy.sparse.dia_array((values[inside], offsets[inside]), shape=shape).tocsr()
