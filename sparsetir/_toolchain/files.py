"""Where the cache lies, and how a file gets into it whole."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def cache_root() -> Path:
    """``$SPARSETIR_CACHE_DIR``, or a folder in the user's cache."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SPARSETIR_CACHE_DIR") or Path(base, "sparsetir")).absolute()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which replaces ``path`` unless an exception is raised."""
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
