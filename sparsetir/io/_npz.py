"""Reads the archives of `scipy.sparse.save_npz`.

`scipy.sparse.load_npz` is not used: it truncates fractional indices, drops the entries past
the end of indptr and lets through indices that later crash SciPy's native code.
"""

import math
import zipfile
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_memory, check_size
from sparsetir.io._structure import check_indices, check_indptr, csr_from_coordinates

_KIND_NAMES = {"iu": "integers", "biuf": "real numbers", "SU": "text"}


def read_npz(stream: BinaryIO) -> scipy.sparse.csr_array:
    arrays = _read_arrays(stream)
    layout = _take(arrays, "format", "SU", ndim=0).item()
    layout = layout.decode(errors="replace") if isinstance(layout, bytes) else layout
    sizes = _take(arrays, "shape", "iu", ndim=1).tolist()
    if len(sizes) != 2:
        raise FileFault(f"the array is {len(sizes)}-dimensional; expected a matrix")
    shape = (sizes[0], sizes[1])
    values = _take(arrays, "data", "biuf", ndim={"bsr": 3, "dia": 2}.get(layout, 1))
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


def _read_arrays(stream: BinaryIO) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(stream) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if "format" not in names:
                raise FileFault(
                    f"not written by scipy.sparse.save_npz: it holds {quote(', '.join(names))}"
                )
            if len(set(names)) < len(names):
                raise FileFault("the archive holds two arrays of the same name")
            wanted = {"format", "shape", "data", "indptr", "indices"}
            wanted |= {"row", "col", "coords", "offsets"}
            return {
                name: _read_array(archive, member, name)
                for name, member in zip(names, archive.infolist(), strict=True)
                if name in wanted
            }
    except (FileFault, MemoryError):
        raise
    except Exception as error:
        # zipfile, its decompressors and NumPy's header parser raise a dozen unrelated types.
        raise FileFault(f"the archive is damaged or cut short: {error}") from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> np.ndarray:
    with archive.open(member) as stream:
        # NumPy allocates what the header claims before it reads anything.
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        if dtype.hasobject:
            raise FileFault(f"{name} holds pickled objects, which are never loaded")
        declared, stored = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
        check_memory(declared, name)
        if declared != stored:
            raise FileFault(f"{name} declares {declared:,} bytes, but holds {stored:,}")
        stream.seek(0)
        array = np.lib.format.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _take(arrays: dict[str, np.ndarray], name: str, kinds: str, ndim: int) -> np.ndarray:
    if name not in arrays:
        raise FileFault(f"the array {name!r} is missing")
    array = arrays[name]
    if array.dtype.kind not in kinds:
        raise FileFault(f"{name} is {array.dtype}; expected {_KIND_NAMES[kinds]}")
    if array.ndim != ndim:
        raise FileFault(f"{name} is {array.ndim}-dimensional; expected {ndim}-dimensional")
    return array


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
    indptr, indices = (_take(arrays, name, "iu", ndim=1) for name in ("indptr", "indices"))
    _check_one_per_value("indices", indices, values)
    check_indptr(indptr, groups, len(indices))
    check_indices("indices", indices, extent)
    container = getattr(scipy.sparse, f"{layout}_array")
    return container((values, indices, indptr), shape=shape).tocsr()


def _from_coordinates(
    arrays: dict[str, np.ndarray], values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    if "coords" in arrays:
        coordinates = list(_take(arrays, "coords", "iu", ndim=2))
        if len(coordinates) != 2:
            raise FileFault(f"coords has {len(coordinates)} axes; expected 2")
    else:
        coordinates = [_take(arrays, name, "iu", ndim=1) for name in ("row", "col")]
    for name, ids, extent in zip(("row", "col"), coordinates, shape, strict=True):
        _check_one_per_value(name, ids, values)
        check_indices(name, ids, extent)
    rows, cols = coordinates
    return csr_from_coordinates(values, rows, cols, shape)


def _from_diagonals(
    arrays: dict[str, np.ndarray], values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    offsets = _take(arrays, "offsets", "iu", ndim=1)
    _check_one_per_value("offsets", offsets, values)
    if len(np.unique(offsets)) < len(offsets):
        raise FileFault("offsets names a diagonal twice")
    # A diagonal outside the matrix is legal, but SciPy would wrap its offset to 32 bits.
    inside = (offsets > -shape[0]) & (offsets < shape[1])
    return scipy.sparse.dia_array((values[inside], offsets[inside]), shape=shape).tocsr()
