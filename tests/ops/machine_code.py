"""Compiles many functions in one file, since nvcc spends most of its time on headers."""

from sparsetir._toolchain.resources import resources_of
from sparsetir.backend.artifacts import cuda_artifact


def kernels_of(functions, arch):
    """The resources of each labelled function's kernels."""
    heads, bodies = [], []
    for label, func in functions.items():
        device = cuda_artifact(func).source.split("#include <tvm/ffi/c_api.h>")[0]
        head, start, rest = device.partition('extern "C" __global__')
        heads.append(head)
        bodies.append((start + rest).replace("run_kernel", f"{label}_kernel"))
    kernels = resources_of(
        "\n".join(["#include <math_constants.h>", max(heads, key=len), *bodies]), arch
    ).kernels
    found = {
        label: [k for k in kernels if k.name.startswith(f"{label}_kernel")] for label in functions
    }
    assert all(found.values())
    return found
