"""Runs one CUDA file, on a GPU or in the simulator."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

from sparsetir import sim
from sparsetir._toolchain.architectures import FIRST_WITH_BFLOAT16, capability, shared_memory_limit
from sparsetir._toolchain.nvcc import compile_library
from sparsetir._toolchain.resources import Resources, dynamic_shared_memory, resources_of
from sparsetir.errors import InputError, ScheduleError, ToolchainError
from sparsetir.runtime.cuda import require_torch
from sparsetir.runtime.executor import Executor, Region
from sparsetir.runtime.hardware import needs_of
from sparsetir.runtime.native import NativeExecutor

_DEFAULT_ARCH = "sm_80"
_IS_DEFERRED = contextvars.ContextVar("is_deferred", default=False)


@contextlib.contextmanager
def compiling_on_first_call() -> Iterator[None]:
    """For simulated kernels that are built only for their source."""
    token = _IS_DEFERRED.set(True)
    try:
        yield
    finally:
        _IS_DEFERRED.reset(token)


def choose_arch(arch: str | None, needs_gpu: bool) -> str:
    if arch is not None:
        if not isinstance(arch, str) or not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
            raise InputError(f"arch must name a GPU architecture such as 'sm_90', not {arch!r}")
        return arch
    if not needs_gpu:
        return _DEFAULT_ARCH
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        raise ToolchainError(
            "the target 'cuda' needs a GPU and a CUDA build of torch. Without them, pass "
            "arch='sm_80' or the like to compile only, or run on 'cuda-sim'"
        )
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def check_fit(name: str, source: str, arch: str) -> None:
    """Refuses what ``arch`` lacks, where nvcc or the launch would fail without a cause."""
    if capability(arch) < FIRST_WITH_BFLOAT16 and "<cuda_bf16.h>" in source:
        raise ToolchainError(
            f"{name} uses bfloat16, which needs sm_{FIRST_WITH_BFLOAT16} or later, but the GPU is "
            f"{arch}; use float16 or float32"
        )
    needed = max(dynamic_shared_memory(source).values(), default=0)
    if needed > (limit := shared_memory_limit(arch)):
        raise ScheduleError(
            f"{name} takes {needed} bytes of shared memory, but a block on {arch} has at most "
            f"{limit}; use smaller tiles, or compute the caches at an inner loop"
        )


class GpuExecutor(NativeExecutor):
    def __init__(self, source: str, arch: str) -> None:
        super().__init__(compile_library(source, arch), source, "cuda", needs_of(arch))
        self.arch = arch

    def resources(self) -> Resources:
        return resources_of(self.source, self.arch)


class AnyGpuExecutor(GpuExecutor):
    """For a build with no ``arch``. A call on another kind of GPU compiles for that one too."""

    def __init__(self, source: str, arch: str) -> None:
        super().__init__(source, arch)
        self._others: dict[str, GpuExecutor] = {}

    def suited_to(self, device: str) -> Executor:
        arch = "sm_{}{}".format(*require_torch().cuda.get_device_capability(device))
        if arch != self.arch and arch not in self._others:
            check_fit(f"the kernel on {device}", self.source, arch)
            self._others[arch] = GpuExecutor(self.source, arch)
        return self._others.get(arch, self)


class SimulatedExecutor(Executor):
    target = "cuda-sim"
    wants_regions = True

    def __init__(self, source: str, arch: str) -> None:
        self._source, self.arch = source, arch
        if not _IS_DEFERRED.get():
            _ = self._simulator

    @functools.cached_property
    def _simulator(self) -> sim.Simulator:
        return sim.Simulator(self._source)

    @property
    def source(self) -> str:
        return self._source

    def run(self, args: list[Any], regions: list[Region]) -> None:
        self._simulator.run(args, [sim.Region(*region) for region in regions])

    def profile(self, args: list[Any], regions: list[Region]) -> Any:
        return self._simulator.profile(args, [sim.Region(*region) for region in regions])

    def resources(self) -> Resources:
        return resources_of(self.source, self.arch)
