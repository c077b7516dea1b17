"""Temporary folders, in the first place that has room."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sparsetir._toolchain.files import cache_root, digest
from sparsetir.errors import ToolchainError

Result = TypeVar("Result")

# LLVM ends the process when it cannot write, so room for its file is tested beforehand.
_ROOM_TO_START = 2**20
# A compiler removes its temporaries when it fails, and so frees the room that it lacked.
_ROOM_OF_A_COMPILER = 2**25
# A library is never unloaded, so each is loaded only once.
_libraries: dict[tuple[str, Any], Any] = {}


def _places() -> list[Path | None]:
    """None is the system's folder. It comes first, since the cache may be deleted at any time."""
    return [None, cache_root(), Path("/dev/shm")]


def in_scratch(work: Callable[[Path], Result]) -> Result:
    """``work(folder)`` in a new folder, and again elsewhere if the folder was at fault."""
    causes = []
    for place in _places():
        try:
            return _within(place, work)
        except OSError as error:
            causes.append(f"in {place or 'the temporary folder'}: {error.strerror or error}")
    raise ToolchainError(
        f"a kernel's files could not be used anywhere ({'; '.join(causes)}). Free some space, "
        "or set TMPDIR to a folder that has it"
    )


def _within(place: Path | None, work: Callable[[Path], Result]) -> Result:
    if place is not None:
        place.mkdir(parents=True, exist_ok=True)
    # TemporaryDirectory would also be removed at the exit of a child that was forked meanwhile.
    folder = Path(tempfile.mkdtemp(prefix="sparsetir-", dir=place))
    try:
        _require_room(folder, _ROOM_TO_START)
        return work(folder)
    except ToolchainError:
        _require_room(folder, _ROOM_OF_A_COMPILER)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _require_room(folder: Path, nbytes: int) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, nbytes)


def load_library(code: bytes, load: Callable[[str], Result]) -> Result:
    """From a copy of its own, since truncating a loaded library's file crashes the process."""
    name = digest(code)

    def work(folder: Path) -> Result:
        # The loader would give back an earlier library of the same path.
        library = folder / f"kernel-{name}.so"
        library.write_bytes(code)
        return load(str(library))

    if (name, load) not in _libraries:
        _libraries[name, load] = in_scratch(work)
    return _libraries[name, load]
