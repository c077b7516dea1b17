"""Finds and runs g++ and NVIDIA's tools."""

import functools
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparsetir.errors import ToolchainError


def find_cxx() -> Path:
    """The C++ compiler: ``$CXX``, or else g++."""
    name = os.environ.get("CXX") or "g++"
    found = shutil.which(name)
    if found is None:
        raise ToolchainError(
            f"the C++ compiler '{name}' was not found. Install g++ (on Debian and Ubuntu: "
            "apt-get install g++), or set CXX to its path"
        )
    return Path(found)


def find_cuda_tool(name: str) -> Path:
    return cuda_tools(name)[0]


def cuda_tools(name: str) -> list[Path]:
    """Each nvcc, cuobjdump or the like: in ``$CUDA_HOME``, the ``cuda`` extra and ``PATH``."""
    found = [folder / name for folder in _cuda_bin_folders() if (folder / name).is_file()]
    if on_path := shutil.which(name):
        found.append(Path(on_path).resolve())
    if not found:
        raise ToolchainError(
            f"{name} was not found. Install sparsetir with its cuda extra (in a clone: "
            "pip install '.[cuda]'), or set CUDA_HOME to a CUDA toolkit"
        )
    return found


def _cuda_bin_folders() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home) / "bin"
    spec = importlib.util.find_spec("nvidia")
    for root in (spec.submodule_search_locations or ()) if spec else ():
        yield from sorted(Path(root).glob("cu[0-9]*/bin"), reverse=True)


def run_tool(command: Sequence[str | Path], env: dict[str, str] | None = None) -> str:
    """Runs a compiler, without a shell, and returns all that it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=None if env is None else {**os.environ, **env},
        )
    except OSError as error:
        raise ToolchainError(f"{words[0]} could not be run: {error}") from error
    if done.returncode != 0:
        raise ToolchainError(f"{Path(words[0]).name} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def run_compiler(command: Sequence[str | Path], output: Path) -> str:
    """Its temporaries go beside ``output``, where there is known to be room."""
    return run_tool([*command, "-o", output], {"TMPDIR": str(output.parent)})


@functools.cache
def tool_version(tool: Path) -> str:
    """The tool's own version text, for cache keys."""
    return run_tool([tool, "--version"])
