"""Compiles CUDA source. TVM's own wrapper would turn on fast math."""

import importlib.util
from pathlib import Path

from sparsetir._toolchain.cache import cached_file
from sparsetir._toolchain.compilers import find_cuda_tool, find_cxx, run_tool, tool_version
from sparsetir.errors import ToolchainError


def compile_library(source: str, arch: str, ffi: Path | None = None) -> Path:
    """A shared library with the kernels and their launcher, which tvm_ffi can load.

    ``ffi`` holds tvm_ffi's include/ and lib/, on a machine where it is not installed.
    """
    toolkit, ffi = find_cuda_tool("nvcc").parent.parent, ffi or ffi_folder()
    folders = [toolkit / "lib", toolkit / "lib64", ffi / "lib"]
    flags = ["-shared", "-Xcompiler", "-fPIC", *(f"-L{folder}" for folder in folders), "-ltvm_ffi"]
    return _compile(source, arch, ".so", flags, ffi)


def compile_cubin(source: str, arch: str) -> Path:
    return _compile(source, arch, ".cubin", ["-cubin"])


def assembler_report(source: str, arch: str) -> str:
    """What ptxas says of each kernel's registers and memory."""
    return _compile(source, arch, ".txt", ["-cubin", "-Xptxas", "-v"]).read_text(encoding="utf-8")


def _compile(
    source: str, arch: str, suffix: str, flags: list[str], ffi: Path | None = None
) -> Path:
    nvcc, ffi = find_cuda_tool("nvcc"), ffi or ffi_folder()
    flags = ["-std=c++17", "-O3", f"-arch={arch}", f"-I{ffi / 'include'}", *flags]

    def produce(path: Path) -> None:
        unit = path.with_suffix(".cu")
        unit.write_text(source, encoding="utf-8")
        printed = run_tool([nvcc, "-ccbin", find_cxx(), unit, *flags, "-o", path])
        if suffix == ".txt":
            path.write_text(printed, encoding="utf-8")

    return cached_file([tool_version(nvcc), *flags, source], suffix, produce)


def ffi_folder() -> Path:
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        raise ToolchainError("apache-tvm-ffi is not installed; reinstall sparsetir")
    return Path(spec.origin).parent
