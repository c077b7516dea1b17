"""The cache on disk, and missing compilers."""

import subprocess
import sys
from pathlib import Path

import pytest

import sparsetir as st
from sparsetir._toolchain import compilers
from sparsetir.backend.artifacts import cuda_artifact
from tests.kernels import CASES

_BUILD_AGAIN = """
import numpy as np

import sparsetir as st
from sparsetir.backend import artifacts
from tests.kernels import CASES

artifacts.to_loops = None
case = CASES["spmm_csr"]
case.check(st.build(case.func), np.random.default_rng(0))
assert "__global__" in artifacts.cuda_artifact(case.func).source
"""


def test_a_new_process_generates_and_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path))

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    st.build(CASES["spmm_csr"].func)
    cuda_artifact(CASES["spmm_csr"].func)
    first = files()
    assert {".json", ".so"} <= {path.suffix for path in first}
    subprocess.run([sys.executable, "-c", _BUILD_AGAIN], check=True, cwd=Path(__file__).parents[2])
    assert files() == first


@pytest.mark.parametrize(("target", "arch"), [("cpu", None), ("cuda-sim", None), ("cuda", "sm_80")])
def test_without_gxx(target, arch, monkeypatch, tmp_path):
    if target == "cuda":
        compilers.find_cuda_tool("nvcc")
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(st.ToolchainError, match=r"'g\+\+' was not found.*apt-get install g\+\+"):
        st.build(CASES["spmm_csr"].func, target, arch)


def test_without_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compilers, "_cuda_bin_folders", list)
    with pytest.raises(st.ToolchainError, match=r"nvcc was not found.*pip install '\.\[cuda\]'"):
        st.build(CASES["spmm_csr"].func, "cuda", arch="sm_80")


def test_a_damaged_entry_is_made_again(monkeypatch, tmp_path, rng):
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path))
    case = CASES["spmm_csr"]
    st.build(case.func)
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entries
    for path in entries:
        # A library may be loaded, so it is replaced and not overwritten.
        path.unlink()
        path.write_bytes(b"cut short")
    case.check(st.build(case.func), rng)


def test_cuda_without_a_gpu_or_an_arch(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(st.ToolchainError, match=r"needs a GPU.*arch='sm_80'.*'cuda-sim'"):
        st.build(CASES["spmm_csr"].func, "cuda")
