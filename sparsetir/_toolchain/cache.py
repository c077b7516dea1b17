"""The on-disk cache of compiled files."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_LAYOUT = "v1"


def cache_folder() -> Path:
    """``$SPARSETIR_CACHE_DIR``, or the user's cache folder; a temporary one if it is read-only."""
    root = os.environ.get("SPARSETIR_CACHE_DIR")
    if not root:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        root = os.path.join(base, "sparsetir")
    folder = Path(root).absolute() / _LAYOUT
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _scratch_folder()


@functools.cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="sparsetir-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cached_file(key: Iterable[str], suffix: str, produce: Callable[[Path], object]) -> Path:
    """The file that belongs to ``key``, made by ``produce(path)`` unless a sound one exists.

    ``produce`` may leave other files beside ``path``; they are removed. An entry's name holds
    the digest of its content, so a damaged one is noticed, and it appears by one rename, so
    several processes may race for it.
    """
    folder = cache_folder() / _digest("\0".join(key).encode())
    for entry in folder.glob(f"*{suffix}"):
        with contextlib.suppress(OSError):
            if entry.name == _digest(entry.read_bytes()) + suffix:
                return entry
            entry.unlink()
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder) as scratch:
        made = Path(scratch) / f"kernel{suffix}"
        produce(made)
        return made.replace(folder / (_digest(made.read_bytes()) + suffix))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
