"""Arguments and regions in the layout that the compiled code reads."""

import ctypes
import numbers
import struct
from collections.abc import Sequence

from sparsetir.errors import InputError
from sparsetir.sim._region import Region

# TVMFFIAny: a type index, padding and the value.
_INTEGER = struct.Struct("=i4xq")
_FLOAT = struct.Struct("=i4xd")
_INTEGER_TYPE_INDEX = 1
_FLOAT_TYPE_INDEX = 3


class _PackedRegion(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_size_t),
        ("nbytes", ctypes.c_size_t),
        ("itemsize", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
        ("initialized", ctypes.c_bool),
        ("position", ctypes.c_size_t),
    )


def pack_arguments(args: Sequence[int | float]) -> bytes:
    return b"".join(_pack_argument(position, value) for position, value in enumerate(args))


def _pack_argument(position: int, value: object) -> bytes:
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**64:
            raise InputError(f"argument {position} does not fit in 64 bits: {value}")
        return _INTEGER.pack(_INTEGER_TYPE_INDEX, ctypes.c_int64(int(value)).value)
    if isinstance(value, numbers.Real):
        return _FLOAT.pack(_FLOAT_TYPE_INDEX, value)
    raise InputError(f"argument {position} must be an int or a float, not {type(value).__name__}")


def pack_regions(regions: Sequence[Region]) -> ctypes.Array[_PackedRegion]:
    packed = [
        _PackedRegion(
            r.name.encode(), r.address, r.nbytes, r.itemsize, r.writable, r.initialized, position
        )
        for position, r in enumerate(regions)
    ]
    return (_PackedRegion * len(packed))(*packed)
