"""Links a kernel's machine code into a shared library."""

import hashlib
from pathlib import Path

from sparsetir._toolchain.cache import cached
from sparsetir._toolchain.compilers import find_cxx, run_compiler, tool_version

_SUPPORT = Path(__file__).with_name("support.c")


def link(machine_code: bytes) -> bytes:
    cxx = find_cxx()
    key = ["cpu", tool_version(cxx), _SUPPORT.read_text(encoding="utf-8")]

    def compile_support(path: Path) -> None:
        run_compiler([cxx, "-x", "c", "-O2", "-fPIC", "-fopenmp", "-c", _SUPPORT], path)

    def produce(library: Path) -> None:
        code, support = library.with_suffix(".o"), library.with_name("support.o")
        code.write_bytes(machine_code)
        support.write_bytes(cached(key, ".o", compile_support))
        # Symbolic binding keeps TVM's own runtime from answering the kernel's calls.
        flags = ["-shared", "-fopenmp", "-nodefaultlibs", "-Wl,-Bsymbolic,-z,nodelete"]
        libraries = ["-lgomp", "-lm", "-lpthread", "-lc", "-lgcc"]
        run_compiler([cxx, *flags, code, support, *libraries], library)

    return cached([*key, hashlib.sha256(machine_code).hexdigest()], ".so", produce)
