"""Finds a CUDA file's kernels and arrays, and describes them to the stand-in headers."""

import re
from collections.abc import Iterator

from sparsetir.errors import ToolchainError

_LAUNCHER_START = "#include <tvm/ffi/c_api.h>"
_MAX_THREADS = 1024

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r"__global__\s+void\s+(?:__launch_bounds__\((?P<bound>\d+)[^)]*\)\s*)?(?P<name>\w+)\s*\("
)
_DECLARATION = re.compile(
    r"\s*(?P<extern>extern\s+)?(?P<shared>__shared__\s+)?"
    r"(?:(?:alignas|__align__)\((?P<alignment>\d+)\)\s*)?"
    r"(?P<type>\w[\w:\s]*?(?:<.*>)?[\s*]+)(?P<variable>\w+)(?P<shape>(?:\[[^\]]*\])*);\s*"
)
_FRAGMENT = re.compile(r"\bfragment\b")
# TVM appends _ptr to a buffer's name, and then a number if the name is taken.
_POINTER_SUFFIX = re.compile(r"_ptr(?=(_\d+)?$)")


def declaration_macros(source: str) -> str:
    """What ``__shared__``, ``alignas`` and ``fragment`` mean on each line; see ``arrays.cuh``."""
    return "".join(f"#define {macro}\n" for macro in _macros(source))


def _macros(source: str) -> Iterator[str]:
    in_device_code = True
    for number, line in enumerate(_without_comments(source).split("\n"), 1):
        in_device_code = in_device_code and _LAUNCHER_START not in line
        if _FRAGMENT.search(line):
            yield f"SIM_FRAGMENT_{number} {_fragment_macro(number, line)}"
        shared = re.search(r"\b__shared__\b", line)
        if not shared and "alignas" not in line:
            continue
        declaration = _DECLARATION.fullmatch(line) if in_device_code else None
        alignas = "__align__(sim_bytes)"
        if shared and declaration:
            space = "kDynamicShared" if declaration["extern"] else "kShared"
            yield f"SIM_SHARED_{number} {_declare(number, space, declaration)}"
        elif shared:
            raise ToolchainError(
                "the simulator needs each shared array declared on a line of its own, "
                f"but line {number} is: {line.strip()}"
            )
        elif declaration and declaration["alignment"]:
            alignas = _declare(number, "kLocal", declaration)
        yield f"SIM_ALIGNAS_{number}(sim_bytes) {alignas}"


def _fragment_macro(number: int, line: str) -> str:
    declaration = _DECLARATION.fullmatch(_FRAGMENT.sub("sim_fragment", line))
    if not declaration or "sim_fragment<" not in declaration["type"]:
        return "sim_fragment"
    declare = _declare(number, "kLocal", declaration)
    return f"Unused sim_namespace_{number}; {declare} nvcuda::wmma::sim_fragment"


def _declare(line: int, space: str, declaration: re.Match[str]) -> str:
    variable = declaration["variable"]
    name = _POINTER_SUFFIX.sub("", variable)
    alignment = declaration["alignment"] or 0
    array_type = declaration["type"] + declaration["shape"]
    return f'SIM_DECLARE({line}, {space}, {variable}, "{name}", {alignment}, {array_type})'


def kernel_table(source: str) -> str:
    """The definition of ``sim_kernels``: each kernel's code, name and launch bound."""
    bounds = {
        kernel["name"]: kernel["bound"] or _MAX_THREADS
        for kernel in _KERNEL.finditer(_without_comments(source))
    }
    rows = "".join(
        f'{{(const void*)::{name}, __stop_sim_kernel_code, "{name}", {bound}}}, '
        for name, bound in bounds.items()
    )
    return f'extern "C" SIM_EXPORT const sim::Kernel sim_kernels[] = {{{rows}{{}}}};\n'


def _without_comments(source: str) -> str:
    """The source with its line numbers kept."""
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source)
