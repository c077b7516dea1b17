"""The on-disk cache of compiled files."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from sparsetir.errors import ToolchainError

_LAYOUT = "v1"
_DEFAULT_MEGABYTES = 2048
# Another process may be about to load an entry that it has just found or made.
_GRACE_SECONDS = 120


def cache_folder(name: str = _LAYOUT) -> Path:
    """In ``$SPARSETIR_CACHE_DIR`` or the user's cache; a temporary one if that is read-only."""
    root = os.environ.get("SPARSETIR_CACHE_DIR")
    if not root:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        root = os.path.join(base, "sparsetir")
    folder = Path(root).absolute() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _scratch_folder(name)


def is_scratch(folder: Path) -> bool:
    """Whether the compile cache's folder is a temporary stand-in."""
    return folder.name != _LAYOUT


@functools.cache
def _scratch_folder(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"sparsetir-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cached_file(key: Iterable[str], suffix: str, produce: Callable[[Path], object]) -> Path:
    """The file that belongs to ``key``, made by ``produce(path)`` unless a sound one exists.

    ``produce`` may leave other files beside ``path``; they are removed. An entry's name holds
    the digest of its content, so a damaged one is noticed, and it appears by one rename, so
    several processes may race for it.
    """
    folder = cache_folder() / _digest("\0".join(key).encode())
    with contextlib.suppress(OSError):
        os.utime(folder)
    for entry in folder.glob(f"*{suffix}"):
        with contextlib.suppress(OSError):
            if entry.name == _digest(entry.read_bytes()) + suffix:
                return entry
            entry.unlink()
    _make_room(folder.parent)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder) as scratch:
        made = Path(scratch) / f"kernel{suffix}"
        produce(made)
        return made.replace(folder / (_digest(made.read_bytes()) + suffix))


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("SPARSETIR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ToolchainError(f"SPARSETIR_CACHE_MB must be a whole number, not {text!r}")
    return int(text) * 2**20


_next_survey: dict[Path, float] = {}


def _make_room(root: Path) -> None:
    """Removes the entries that were used longest ago, until the rest fit the limit."""
    limit, now, entries = size_limit(), time.time(), []
    if now < _next_survey.get(root, 0):
        return
    _next_survey[root] = now + _GRACE_SECONDS
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            size = sum(path.stat().st_size for path in folder.rglob("*"))
            entries.append((folder.stat().st_mtime, size, folder))
    total = sum(size for _, size, _ in entries)
    for used, size, folder in sorted(entries):
        if total <= limit or used > now - _GRACE_SECONDS:
            break
        shutil.rmtree(folder, ignore_errors=True)
        total -= size


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
