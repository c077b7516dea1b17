"""Opens a file for a reader, and names the file in every error."""

import gzip
import os
import zlib
from collections.abc import Callable
from io import BytesIO
from typing import BinaryIO, TypeVar, cast

from sparsetir.errors import InputError
from sparsetir.io._fault import FileFault

_Content = TypeVar("_Content")

_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 512


def read_file(
    path: str | os.PathLike[str], reader: Callable[[str, BinaryIO], _Content]
) -> _Content:
    """`reader` gets the file's name and its bytes, unpacked if they are gzipped."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a str or a Path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if "\0" in name:
        raise InputError(f"{name!r}: a path cannot hold a null character")
    try:
        with open(name, "rb") as file:
            stream: BinaryIO = file if file.seekable() else BytesIO(file.read())
            # Browsers unpack a .gz and keep its name, so only the content can tell.
            if head_of(stream).startswith(_GZIP_MAGIC):
                stream = cast(BinaryIO, gzip.GzipFile(fileobj=stream, mode="rb"))
            if not head_of(stream):
                raise FileFault("the file is empty")
            return reader(name, stream)
    except FileFault as fault:
        place = name if fault.line is None else f"{name}, line {fault.line}"
        raise InputError(f"{place}: {fault.cause}") from fault.__cause__
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name}: the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from error
    except MemoryError as error:
        raise InputError(f"{name}: the content does not fit in the free memory") from error


def head_of(stream: BinaryIO) -> bytes:
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return head
