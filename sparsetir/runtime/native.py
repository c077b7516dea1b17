"""Runs a kernel from a shared library."""

import functools
from collections.abc import Callable
from typing import Any

from sparsetir._toolchain.scratch import load_library
from sparsetir.errors import SparseTIRError, ToolchainError
from sparsetir.runtime.executor import Executor

ENTRY = "run"


def _load_entry(path: str) -> Callable[..., Any]:
    try:
        import tvm_ffi

        return tvm_ffi.load_module(path)[ENTRY]
    except ImportError as error:
        raise ToolchainError(f"the compiled kernel could not be loaded: {error}") from error
    except RuntimeError as error:
        # Nothing may run from some folders, so another is worth a try.
        raise OSError(f"the compiled kernel could not be loaded: {error}") from error


class NativeExecutor(Executor):
    """``code`` is the library's bytes."""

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
        return load_library(self._code, _load_entry)

    def run(self, args: list[Any]) -> None:
        entry = self.entry
        try:
            entry(*args)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise SparseTIRError(f"the kernel failed: {error}") from error
