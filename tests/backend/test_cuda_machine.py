"""What differs between machines with a GPU, shown without one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparsetir as st
from sparsetir._toolchain import nvcc
from sparsetir._toolchain.compilers import find_cuda_tool
from sparsetir.script import from_source
from sparsetir.script import tir as T
from tests.kernels import CASES

# All that TVM's CUDA runtime asks of the driver.
_DRIVER = "\n".join(
    f"int cu{name}(void) {{ return 100; }}"
    for name in (
        *("DeviceGetName", "FuncSetAttribute", "GetErrorName", "GetErrorString", "LaunchKernelEx"),
        *("ModuleGetFunction", "ModuleLoadData", "ModuleUnload", "TensorMapEncodeTiled"),
    )
)
_WITH_A_DRIVER = """
import ctypes, os, sys
for library in sys.argv[1:]:
    ctypes.CDLL(library)

import numpy as np
import tvm_ffi

import sparsetir as st
from sparsetir._toolchain.nvcc import driver_version
from tests.kernels import CASES

case = CASES["spmm_csr"]
case.check(st.build(case.func, "cuda-sim"), np.random.default_rng(0))
st.build(case.func, "cuda", arch="sm_90")
assert tvm_ffi.get_global_func("ffi.Module.create.cuda", allow_missing=True), "TVM saw no driver"
assert driver_version() == 13 and "TVM_COMPILE_FORCE_FALLBACK" not in os.environ
"""


def test_builds_beside_a_driver(tmp_path):
    driver, version = tmp_path / "libcuda.so.1", "void cuDriverGetVersion(int* v) { *v = 13020; }"
    link = ["g++", "-x", "c", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver]
    subprocess.run(link, input=f"{_DRIVER}\n{version}", text=True, check=True)
    runtime = next(find_cuda_tool("nvcc").parents[1].glob("lib*/libcudart.so.*"))
    subprocess.run(
        [sys.executable, "-c", _WITH_A_DRIVER, driver, runtime],
        env=os.environ | {"SPARSETIR_CACHE_DIR": str(tmp_path / "cache")},
        cwd=Path(__file__).parents[2],
        check=True,
    )


@pytest.fixture
def toolkits(tmp_path, monkeypatch):
    """Stand-ins for the nvcc of CUDA 13 and of CUDA 12, found in that order."""
    found = {13: tmp_path / "nvcc13", 12: tmp_path / "nvcc12"}
    for (major, path), codes in zip(found.items(), ["sm_90 sm_120", "sm_70 sm_90"], strict=True):
        answers = f'[ "$1" = --version ] && echo "release {major}.0" || echo {codes}'
        path.write_text(f"#!/bin/sh\n{answers}\n")
        path.chmod(0o755)
    monkeypatch.setattr(nvcc, "cuda_tools", lambda name: list(found.values()))
    return found


@pytest.mark.parametrize(
    ("driver", "torch", "arch", "chosen"),
    [
        (None, None, "sm_90", 13),
        (12, None, "sm_90a", 12),
        (13, "12.8", "sm_90", 12),
        (13, "12.8", "sm_120", 13),
        (13, "13.0", "sm_70", 12),
    ],
)
def test_nvcc_suits_the_driver_and_torch(toolkits, monkeypatch, driver, torch, arch, chosen):
    monkeypatch.setattr(nvcc, "driver_version", lambda: driver)
    monkeypatch.setattr("torch.version.cuda", torch)
    assert nvcc.choose_nvcc(arch) == toolkits[chosen]


def test_no_nvcc_suits(toolkits, monkeypatch):
    monkeypatch.setattr(nvcc, "driver_version", lambda: 12)
    with pytest.raises(st.ToolchainError, match="of CUDA 13, but the driver runs only CUDA 12"):
        nvcc.choose_nvcc("sm_120")
    with pytest.raises(st.ToolchainError, match="cannot compile for sm_61; it knows sm_90"):
        nvcc.choose_nvcc("sm_61")


def counter(dtype):
    """Thread 0 changes a value between two reads by all threads."""

    @T.prim_func
    def count_on(Step: T.Buffer((1,), dtype), Count: T.Buffer((1,), dtype),
                 Seen: T.Buffer((64,), dtype)):  # fmt: skip
        for _ in T.thread_binding(1, "blockIdx.x"):
            for t in T.thread_binding(64, "threadIdx.x"):
                Seen[t] = Count[0]
            Count[0] = Count[0] * Step[0]
            for t in T.thread_binding(64, "threadIdx.x"):
                Seen[t] = Seen[t] * Count[0]

    return count_on


def test_threads_see_a_value_handed_over_at_a_barrier():
    seen = np.zeros(64, "float32")
    st.build(counter("float32"), "cuda-sim")(np.float32([3]), np.float32([2]), seen)
    assert seen.tolist() == [12] * 64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_inputs_are_restrict_around_a_barrier(dtype):
    source = st.build(counter(dtype), "cuda-sim").source
    assert set(re.findall(r"__restrict__ v_([A-Za-z]+)", source)) == {"Step"}


@T.prim_func
def reverse(X: T.Buffer((18000,), "float32"), Y: T.Buffer((18000,), "float32")):
    Held = T.sblock_alloc_buffer((18000,), "float32", scope="shared")
    for _ in T.thread_binding(1, "blockIdx.x"):
        for t in T.thread_binding(90, "threadIdx.x"):
            for k in range(200):
                Held[k * 90 + t] = X[k * 90 + t]
        for t in T.thread_binding(90, "threadIdx.x"):
            for k in range(200):
                Y[k * 90 + t] = Held[17999 - k * 90 - t]


def test_dynamic_shared_memory_is_counted_and_must_fit():
    assert st.build(reverse, "cuda", arch="sm_86").resources().shared_memory == 72000
    with pytest.raises(st.ScheduleError, match=r"takes 72000 bytes .* sm_75 has at most 65536"):
        st.build(reverse, "cuda", arch="sm_75")


def test_bfloat16_is_refused_before_sm_80():
    with pytest.raises(st.ToolchainError, match=r"bfloat16, which needs sm_80 .* is sm_75"):
        st.build(counter("bfloat16"), "cuda", arch="sm_75")


@T.prim_func
def through_a_row(x: T.handle, y: T.handle, rows: T.int32, feat: T.int32):
    I = T.dense_fixed(rows)
    F = T.dense_fixed(feat)
    X = T.match_sparse_buffer(x, (I, F))
    Y = T.match_sparse_buffer(y, (I, F))
    with T.sp_iter([I], "S", "rows") as [i]:
        Row = T.alloc_sparse_buffer((F,))
        with T.sp_iter([F], "S", "fill") as [f]:
            Row[f] = X[i, f] + 1.0
        with T.sp_iter([F], "S", "square") as [f]:
            Y[i, f] = Row[f] * Row[f]


def test_a_scratch_row_takes_its_own_length():
    x, y = np.arange(40 * 70, dtype="float32").reshape(40, 70), np.empty((40, 70), "float32")
    kernel = st.build(through_a_row, "cuda-sim").bind(X=x)
    kernel(Y=y)
    np.testing.assert_array_equal(y, (x + 1) ** 2)
    assert kernel.workspace_size < 1.1 * x.nbytes


def test_a_deterministic_scatter_has_no_atomics(rng):
    case = CASES["spmm_transposed"]
    assert "atomicAdd" in st.build(case.func, "cuda-sim").source
    kernel = st.build(case.func, "cuda-sim", deterministic=True)
    assert "atomic" not in kernel.source
    case.check(kernel, rng)


@pytest.mark.parametrize(
    ("target", "loop"), [("cpu", "parallel(8)"), ("cuda-sim", 'thread_binding(8, "blockIdx.x")')]
)
def test_a_deterministic_build_refuses_atomic_sums_of_floats(target, loop):
    text = f"""
    @T.prim_func
    def total(X: T.Buffer((8,), "float32"), Y: T.Buffer((1,), "float32")):
        for k in T.{loop}:
            with T.sblock("add"):
                vk = T.axis.spatial(8, k)
                T.sblock_attr({{"atomic": True}})
                Y[0] += X[vk]
    """
    with pytest.raises(st.ScheduleError, match="Y is updated atomically"):
        st.build(from_source(text), target, deterministic=True)
    y = np.zeros(1, "int32")
    whole = from_source(text.replace("float32", "int32"))
    st.build(whole, target, deterministic=True)(np.arange(8, dtype="int32"), y)
    assert y[0] == 28
