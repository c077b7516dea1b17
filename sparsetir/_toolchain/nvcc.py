"""Compiles CUDA source. TVM's own wrapper would turn on fast math."""

import ctypes
import functools
import importlib.util
import re
import sys
from pathlib import Path

from sparsetir._toolchain.architectures import capability
from sparsetir._toolchain.cache import cached
from sparsetir._toolchain.compilers import (
    cuda_tools,
    find_cxx,
    run_compiler,
    run_tool,
    tool_version,
)
from sparsetir.errors import ToolchainError


def compile_library(source: str, arch: str) -> bytes:
    """A shared library with the kernels and their launcher, which tvm_ffi can load."""
    toolkit, ffi = choose_nvcc(arch).parent.parent, ffi_folder()
    folders = [toolkit / "lib", toolkit / "lib64", ffi / "lib"]
    flags = ["-shared", "-Xcompiler", "-fPIC", *(f"-L{folder}" for folder in folders), "-ltvm_ffi"]
    return _compile(source, arch, ".so", flags)


def compile_cubin(source: str, arch: str) -> bytes:
    return _compile(source, arch, ".cubin", ["-cubin"])


def assembler_report(source: str, arch: str) -> str:
    """What ptxas says of each kernel's registers and memory."""
    return _compile(source, arch, ".txt", ["-cubin", "-Xptxas", "-v"]).decode()


def choose_nvcc(arch: str) -> Path:
    """An nvcc that knows ``arch`` and that this machine's driver can run; torch's own first.

    A library holds its nvcc's CUDA runtime, which needs a driver of that major version.
    """
    found, driver, code = cuda_tools("nvcc"), driver_version(), f"sm_{capability(arch)}"
    able = [nvcc for nvcc in found if code in _architectures(nvcc)]
    fitting = [nvcc for nvcc in able if driver is None or cuda_version(nvcc) <= driver]
    if fitting:
        return min(fitting, key=lambda nvcc: cuda_version(nvcc) != _torch_cuda_version())
    if able:
        raise ToolchainError(
            f"{able[0]} is of CUDA {cuda_version(able[0])}, but the driver runs only CUDA "
            f"{driver}. Update the driver, or set CUDA_HOME to a CUDA {driver} toolkit"
        )
    raise ToolchainError(
        f"{found[0]} cannot compile for {arch}; it knows {', '.join(_architectures(found[0]))}. "
        "Set CUDA_HOME to a toolkit that can"
    )


def cuda_version(nvcc: Path) -> int:
    """The major version."""
    release = re.search(r"release (\d+)", tool_version(nvcc))
    if release is None:
        raise ToolchainError(f"{nvcc} does not state its version, as nvcc would")
    return int(release[1])


@functools.cache
def driver_version() -> int | None:
    """The newest major version of CUDA that the driver runs, if there is a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return version.value // 1000 or None


def _torch_cuda_version() -> int | None:
    version = getattr(sys.modules.get("torch.version"), "cuda", None)
    return int(version.partition(".")[0]) if version else None


@functools.cache
def _architectures(nvcc: Path) -> list[str]:
    return run_tool([nvcc, "--list-gpu-code"]).split()


def _compile(source: str, arch: str, suffix: str, flags: list[str]) -> bytes:
    nvcc, ffi = choose_nvcc(arch), ffi_folder()
    flags = ["-std=c++17", "-O3", f"-arch={arch}", f"-I{ffi / 'include'}", *flags]

    def produce(path: Path) -> None:
        unit = path.with_suffix(".cu")
        unit.write_text(source, encoding="utf-8")
        printed = run_compiler([nvcc, "-ccbin", find_cxx(), unit, *flags], path)
        if suffix == ".txt":
            path.write_text(printed, encoding="utf-8")

    return cached([tool_version(nvcc), *flags, source], suffix, produce)


def ffi_folder() -> Path:
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        raise ToolchainError("apache-tvm-ffi is not installed; reinstall sparsetir")
    return Path(spec.origin).parent
