"""Runs CUDA source with neither TVM nor tvm_ffi's Python package."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsetir import sim
from sparsetir._toolchain.nvcc import compile_library
from sparsetir.errors import SparseTIRError
from sparsetir.runtime import cuda
from sparsetir.runtime.executor import Executor, Region
from sparsetir.sim._abi import pack_arguments
from sparsetir.sim._compile import compile_source

_ANY_BYTES = 16


class _Error(ctypes.Structure):
    """The start of tvm_ffi's error object."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 3),
        ("kind", ctypes.c_void_p),
        ("kind_size", ctypes.c_size_t),
        ("message", ctypes.c_void_p),
        ("message_size", ctypes.c_size_t),
    )


def compiled(source: str, arch: str | None, ffi: Path) -> Path:
    """The library, through the cache. With no `arch`, it is for the simulator."""
    return compile_source(source) if arch is None else compile_library(source, arch, ffi)


class OnGpu(Executor):
    device = target = "cuda"

    def __init__(self, source: str, arch: str, ffi: Path) -> None:
        # Loaded first, so that the kernel's library finds it by name.
        self._ffi = ctypes.CDLL(str(ffi / "lib" / "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)
        self._entry = ctypes.CDLL(str(compiled(source, arch, ffi)))["__tvm_ffi_run"]

    def run(self, args: list[Any]) -> None:
        result = ctypes.create_string_buffer(_ANY_BYTES)
        self._check(self._entry(None, pack_arguments(args), len(args), result))

    def on_device(self, launch: Callable[[Any], Any], device: str) -> Callable[[Any], Any]:
        """The command uses one GPU, which is current already."""
        gpu, index = cuda.require_torch().cuda, int(device.partition(":")[2])

        def launch_there(args: Any) -> Any:
            self.set_stream(index, gpu.current_stream(index).cuda_stream)
            return launch(args)

        return launch_there

    def set_stream(self, index: int, stream: int) -> None:
        kind = cuda.DLPACK_DEVICES[0]
        self._check(self._ffi.TVMFFIEnvSetStream(kind, index, ctypes.c_void_p(stream), None))

    def _check(self, status: int) -> None:
        if status == 0:
            return
        error, cause = ctypes.POINTER(_Error)(), f"status {status}"
        self._ffi.TVMFFIErrorMoveFromRaised(ctypes.byref(error))
        if error:
            cause = ctypes.string_at(error[0].message, error[0].message_size).decode()
            self._ffi.TVMFFIObjectDecRef(error)
        raise SparseTIRError(f"the kernel failed: {cause}")


class Simulated(Executor):
    target = "cuda-sim"
    wants_regions = True

    def __init__(self, source: str) -> None:
        self._simulator = sim.Simulator(source)

    def run(self, args: list[Any], regions: list[Region]) -> None:
        self._simulator.run(args, [sim.Region(*region) for region in regions])


def maker(arch: str | None, ffi: Path) -> Callable[[str], Executor]:
    """Gives one executor for each source."""
    return functools.cache(lambda x: Simulated(x) if arch is None else OnGpu(x, arch, ffi))
