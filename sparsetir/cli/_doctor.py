"""`sparsetir doctor`."""

import argparse
import contextlib
import importlib
import importlib.util
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sparsetir import __version__
from sparsetir._toolchain.cache import cache_folder, size_limit
from sparsetir._toolchain.compilers import find_cuda_tool, find_cxx, run_tool, tool_version
from sparsetir._toolchain.scratch import in_scratch
from sparsetir.errors import SparseTIRError, ToolchainError

_EXIT_FAULT = 1
_OPENMP_PROGRAM = """#include <omp.h>
#include <stdio.h>
int main() { printf("threads: %d", omp_get_max_threads()); }
"""


class _Absent(Exception):
    """Something optional is not there, which is no fault."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation",
        description="Check the tools, and build and run a tiny kernel for each available target.",
    )
    parser.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    # Each check, and those that must pass before it can be tried.
    checks: dict[str, tuple[Callable[[], str], list[str]]] = {
        "Python": (lambda: f"{platform.python_version()}, sparsetir {__version__}", []),
        "TVM": (_tvm, []),
        "g++": (lambda: tool_version(find_cxx()).partition("\n")[0], []),
        "OpenMP": (_openmp, ["g++"]),
        "nvcc": (_nvcc, []),
        "torch": (_torch, []),
        "GPU": (_gpu, ["torch"]),
        "cache": (_cache, []),
        "cpu": (partial(_trial, "cpu"), ["TVM", "OpenMP"]),
        "cuda-sim": (partial(_trial, "cuda-sim"), ["TVM", "g++"]),
        "cuda": (partial(_trial, "cuda"), ["TVM", "g++", "nvcc", "GPU"]),
    }
    states: dict[str, str] = {}
    for name, (check, needs) in checks.items():
        lacking = ", ".join(need for need in needs if states[need] != "ok")
        states[name], text = ("skipped", f"needs {lacking}") if lacking else _outcome(check)
        print(f"{name:<10}{states[name]:<9}{' '.join(text.split())}", flush=True)
    return _EXIT_FAULT if "FAULT" in states.values() else 0


def _outcome(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "ok", check()
    except _Absent as absence:
        return "absent", str(absence)
    except (SparseTIRError, OSError) as error:
        return "FAULT", str(error)


def _tvm() -> str:
    # Importing it checks the versions, and gives the command that mends them.
    pinned = importlib.import_module("sparsetir._tvm").PINNED
    return ", ".join(f"{package} {version}" for package, version in pinned.items())


def _openmp() -> str:
    def run(folder: Path) -> str:
        source, program = folder / "threads.c", folder / "threads"
        source.write_text(_OPENMP_PROGRAM, encoding="utf-8")
        try:
            run_tool([find_cxx(), "-x", "c", "-fopenmp", source, "-o", program])
            return run_tool([program])
        except ToolchainError as error:
            raise ToolchainError(
                f"{error}. Install g++ with libgomp (on Debian and Ubuntu: apt-get install g++), "
                "or set CXX to a compiler that has OpenMP"
            ) from None

    return in_scratch(run)


def _nvcc() -> str:
    try:
        nvcc = find_cuda_tool("nvcc")
    except ToolchainError as error:
        raise _Absent(error) from None
    release = re.search(r"release [\d.]+", tool_version(nvcc))
    return f"{release[0] if release else 'unknown release'}, {nvcc}"


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        raise _Absent("tensors, layers and the target cuda need it. Run: pip install torch")
    try:
        return str(importlib.import_module("torch").__version__)
    except (ImportError, OSError) as error:
        raise ToolchainError(f"{error}. Run: pip install --force-reinstall torch") from None


def _gpu() -> str:
    torch = importlib.import_module("torch")
    if torch.version.cuda is None:
        raise _Absent("this torch has no CUDA. If you have an NVIDIA GPU, install a CUDA build")
    if not torch.cuda.is_available():
        raise _Absent("torch finds none. If you have one, see nvidia-smi and CUDA_VISIBLE_DEVICES")
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()}, sm_{major}{minor}, CUDA {torch.version.cuda}"


def _cache() -> str:
    folder, size = cache_folder(), 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"trial")
    except OSError as error:
        raise ToolchainError(
            f"its folder cannot be written ({error.strerror}), so every process compiles anew. "
            "Set SPARSETIR_CACHE_DIR to one that can"
        ) from None
    for path in folder.glob("*/*"):
        with contextlib.suppress(OSError):  # Another process may be making room.
            size += path.stat().st_size
    return f"{folder}, {size / 2**20:.1f} of {size_limit() // 2**20} MB"


def _trial(target: str) -> str:
    """In a process of its own, since a broken installation may crash."""
    command = [sys.executable, "-m", "sparsetir.cli._trial", target]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise ToolchainError(
            f"{cause}. Mend any fault above, or reinstall sparsetir in a fresh environment. "
            f"To see all of the output, run: {' '.join(command)}"
        )
    return "built and ran SpMM, and the result is right"
