"""Reads NumPy's .npy and .npz files."""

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


def read_npy(stream: IO[bytes], name: str = "the array") -> np.ndarray:
    with reporting_damage(name):
        array = np.lib.format.read_array(stream, allow_pickle=False)
        # Only a read to the end has the checksum tested.
        if stream.read(1):
            raise FileFault(f"{name} holds more bytes than it declares")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_archive(
    stream: BinaryIO, choose: Callable[[list[str]], Container[str]]
) -> dict[str, np.ndarray]:
    """The arrays that `choose` picks from the archive's names."""
    arrays = {}
    with reporting_damage("the archive"), zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        wanted = choose(names)
        if len(set(names)) < len(names):
            raise FileFault("the archive holds two arrays of the same name")
        for name, member in zip(names, archive.infolist(), strict=True):
            if name in wanted:
                check_memory(member.file_size, name)
                arrays[name] = read_npy(archive.open(member), name)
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
def reporting_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except (FileFault, MemoryError):
        raise
    except Exception as error:
        # zipfile, its decompressors and the parsers of NumPy and SciPy raise many types.
        raise FileFault(f"{subject} is damaged, cut short or unsupported: {error}") from error
