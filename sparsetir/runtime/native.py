"""Runs a kernel from a shared library."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from sparsetir._toolchain.cache import cached_file
from sparsetir.errors import SparseTIRError, ToolchainError
from sparsetir.runtime.executor import Executor

ENTRY = "run"


class NativeExecutor(Executor):
    """It keeps the library's bytes, and so outlives its file in the cache."""

    def __init__(self, code: bytes, source: str, device: str, needs: dict[str, Any]) -> None:
        self._code, self._source, self._needs = code, source, needs
        self.device = self.target = device

    @property
    def source(self) -> str:
        return self._source

    def machine_code(self) -> tuple[bytes, dict[str, Any]]:
        return self._code, self._needs

    @functools.cached_property
    def entry(self) -> Callable[..., Any]:
        try:
            import tvm_ffi

            key = ["library", hashlib.sha256(self._code).hexdigest()]
            library = cached_file(key, ".so", lambda path: path.write_bytes(self._code))
            return tvm_ffi.load_module(str(library))[ENTRY]
        except (RuntimeError, OSError, ImportError) as error:
            raise ToolchainError(f"the compiled kernel could not be loaded: {error}") from error

    def run(self, args: list[Any]) -> None:
        entry = self.entry
        try:
            entry(*args)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise SparseTIRError(f"the kernel failed: {error}") from error
