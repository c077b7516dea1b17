"""The real compiler accepts the generated source. Nothing here runs on a GPU."""

import re

import pytest

import sparsetir as st
from sparsetir._toolchain.compilers import find_cuda_tool
from sparsetir._toolchain.nvcc import assembler_report, compile_library
from sparsetir.backend.artifacts import cuda_artifact
from sparsetir.script import from_source
from tests.kernels import CASES


@pytest.fixture(autouse=True)
def nvcc():
    """Nothing else shows that the source is valid CUDA, so these tests never skip."""
    try:
        find_cuda_tool("nvcc")
    except st.ToolchainError as error:
        pytest.fail(str(error), pytrace=False)


def test_the_device_code_of_every_kernel_compiles():
    """One file holds them all, since nvcc spends most of its time on headers."""
    parts = ["#include <cstdint>", "#include <type_traits>", "#include <cuda.h>"]
    for name, case in CASES.items():
        device, _launcher = cuda_artifact(case.func).source.split("#include <tvm/ffi/c_api.h>")
        parts += [f"namespace {name} {{", device.replace("run_kernel", f"{name}_kernel"), "}"]
    report = assembler_report("\n".join(parts), "sm_90")
    assert set(re.findall(r"Compiling entry function '(\w+)_kernel", report)) == set(CASES)


def test_resources_has_an_entry_for_each_launch():
    resources = st.build(CASES["sddmm_fused"].func, "cuda-sim", arch="sm_90").resources()
    assert (resources.arch, len(resources.kernels)) == ("sm_90", 2)
    for kernel in resources.kernels:
        assert kernel.registers > 0 and kernel.instructions["EXIT"] > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_compile(dtype):
    func = from_source(CASES["spmm_transposed"].func.script().replace("float32", dtype))
    assert "registers" in assembler_report(cuda_artifact(func).source, "sm_90")


def test_links_the_source_that_is_simulated():
    func = CASES["spmm_csr"].func
    kernel = st.build(func, "cuda", arch="sm_80")
    assert kernel.target == "cuda"
    assert kernel.source == st.build(func, "cuda-sim").source
    assert b"__tvm_ffi_run\0" in compile_library(kernel.source, "sm_80")
