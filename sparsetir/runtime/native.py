"""Runs a kernel from a shared library."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from sparsetir.errors import SparseTIRError, ToolchainError
from sparsetir.runtime.executor import Executor

ENTRY = "run"


class NativeExecutor(Executor):
    def __init__(self, library: Path, source: str, device: str) -> None:
        self.library, self._source = library, source
        self.device = self.target = device

    @property
    def source(self) -> str:
        return self._source

    @functools.cached_property
    def entry(self) -> Callable[..., Any]:
        try:
            return tvm_ffi.load_module(str(self.library))[ENTRY]
        except (RuntimeError, OSError) as error:
            raise ToolchainError(f"the compiled kernel could not be loaded: {error}") from error

    def run(self, args: list[Any]) -> None:
        entry = self.entry
        try:
            entry(*args)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise SparseTIRError(f"the kernel failed: {error}") from error
