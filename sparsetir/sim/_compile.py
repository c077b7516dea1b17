"""Builds the engine once, and each CUDA file against it."""

import ctypes
import functools
import platform
from collections.abc import Sequence
from pathlib import Path

from sparsetir._toolchain.cache import cached
from sparsetir._toolchain.compilers import find_cxx, run_compiler, tool_version
from sparsetir._toolchain.files import digest
from sparsetir._toolchain.forks import fork_safe_lock
from sparsetir._toolchain.scratch import load_library
from sparsetir.sim._outline import declaration_macros, kernel_table

_INCLUDE = Path(__file__).parent / "include"
_ENGINE = Path(__file__).parent / "engine"
_ENGINE_BUILD_LOCK = fork_safe_lock()

_LIBRARY_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden")
# Fibers switch stacks behind the back of a shadow stack.
_ENGINE_FLAGS = (*_LIBRARY_FLAGS, "-O2", "-fcf-protection=none", "-pthread")
_SOURCE_FLAGS = (
    *_LIBRARY_FLAGS,
    # The quickest to compile, and no access is optimized away before it is checked.
    "-O0",
    "-w",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-plt",
    "-nostdinc",
    # The engine, not the sanitizers' own libraries, answers the calls that these insert.
    "-nostdlib",
    "-fsanitize=thread,bounds",
    "-fsanitize-coverage=trace-pc",
    "--param=tsan-instrument-func-entry-exit=0",
)

# Headers that the source includes, and from which it needs no more than prelude.cuh has.
_EMPTY_HEADERS = (
    "cstdint",
    "cuda.h",
    "cuda_runtime.h",
    "math.h",
    "sm_61_intrinsics.h",
    "tvm/ffi/c_api.h",
    "tvm/ffi/extra/c_env_api.h",
    "tvm/ffi/extra/cuda/device_guard.h",
    "tvm/ffi/function.h",
    "type_traits",
)


def compile_source(source: str) -> bytes:
    """The library of ``source``, instrumented and linked against the engine, which this loads."""
    cxx = find_cxx()
    engine = _compile_engine(cxx)
    unit = (
        '#include "prelude.cuh"\n'
        f"{declaration_macros(source)}"
        '#include "kernel.cu"\n'
        f"{kernel_table(source)}"
    )

    def produce(library: Path) -> None:
        folder = library.parent
        files = {**dict.fromkeys(_EMPTY_HEADERS, ""), "kernel.cu": source, "unit.cc": unit}
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        flags = [*_SOURCE_FLAGS, f"-I{_INCLUDE}", f"-I{folder}"]
        (folder / "engine.so").write_bytes(engine)
        run_compiler([cxx, *flags, folder / "unit.cc", folder / "engine.so", "-lgcc"], library)

    key = [*_build_key(cxx, _SOURCE_FLAGS), digest(engine), unit, source]
    return cached(key, ".so", produce)


def _compile_engine(cxx: Path) -> bytes:
    key = _build_key(cxx, _ENGINE_FLAGS)
    # By this name a source's library finds the engine that is loaded, which needs no file.
    name = f"-Wl,-soname,sparsetir-sim-{digest(repr(key).encode())}.so"

    def produce(library: Path) -> None:
        # As one unit it builds sooner, and the checks are inlined into the hooks.
        unit = library.with_name("engine.cc")
        unit.write_text("".join(f'#include "{cc.name}"\n' for cc in sorted(_ENGINE.glob("*.cc"))))
        run_compiler([cxx, *_ENGINE_FLAGS, name, "-iquote", _ENGINE, unit], library)

    with _ENGINE_BUILD_LOCK:
        engine = cached([*key, name], ".so", produce)
        load_library(engine, ctypes.CDLL)
    return engine


def _build_key(cxx: Path, flags: Sequence[str]) -> list[str]:
    return ["sim", platform.machine(), tool_version(cxx), *flags, _own_sources()]


@functools.cache
def _own_sources() -> str:
    paths = sorted([*_INCLUDE.iterdir(), *_ENGINE.iterdir()])
    return "\0".join(path.read_text(encoding="utf-8") for path in paths)
