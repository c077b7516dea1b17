"""Reads NumPy's .npy and .npz files, without trusting their headers."""

import math
import os
import zipfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO

import numpy as np

from sparsetir.io._fault import FileFault
from sparsetir.io._limits import check_memory

ZIP_MAGIC = b"PK\x03\x04"
NPY_MAGIC = b"\x93NUMPY"
_KIND_NAMES = {"iu": "integers", "biuf": "real numbers", "SU": "text"}


def read_npy(stream: BinaryIO) -> np.ndarray:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    with _reporting_damage("file"):
        return _read_array(stream, size, "the array")


def read_archive(
    stream: BinaryIO, choose: Callable[[list[str]], Container[str]]
) -> dict[str, np.ndarray]:
    """The arrays that `choose` picks from the archive's names."""
    arrays = {}
    with _reporting_damage("archive"), zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        wanted = choose(names)
        if len(set(names)) < len(names):
            raise FileFault("the archive holds two arrays of the same name")
        for name, member in zip(names, archive.infolist(), strict=True):
            if name in wanted:
                with archive.open(member) as content:
                    arrays[name] = _read_array(content, member.file_size, name)
    return arrays


def take(arrays: dict[str, np.ndarray], name: str, kinds: str, ndim: int) -> np.ndarray:
    if name not in arrays:
        raise FileFault(f"the array {name!r} is missing")
    array = arrays[name]
    if array.dtype.kind not in kinds:
        raise FileFault(f"{name} is {array.dtype}; expected {_KIND_NAMES[kinds]}")
    if array.ndim != ndim:
        raise FileFault(f"{name} is {array.ndim}-dimensional; expected {ndim}-dimensional")
    return array


@contextmanager
def _reporting_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except (FileFault, MemoryError):
        raise
    except Exception as error:
        # zipfile, its decompressors and NumPy's header parser raise a dozen unrelated types.
        raise FileFault(f"the {subject} is damaged or cut short: {error}") from error


def _read_array(stream: IO[bytes], size: int, name: str) -> np.ndarray:
    # NumPy allocates what the header claims before it reads anything.
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise FileFault(f"{name} holds pickled objects, which are never loaded")
    declared, stored = math.prod(shape) * dtype.itemsize, size - stream.tell()
    check_memory(declared, name)
    if declared != stored:
        raise FileFault(f"{name} declares {declared:,} bytes, but holds {stored:,}")
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
