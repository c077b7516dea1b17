"""Exported kernels and plans."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir import ops
from sparsetir.runtime import hardware, load
from tests.kernels import CASES as KERNELS
from tests.ops.conftest import needs_gpu
from tests.ops.matrices import integers
from tests.ops.placement import fetch, put
from tests.ops.test_plans import CASES as PLANS
from tests.ops.test_plans import MATRIX, SITES

CASES = PLANS | {
    "segments": (ops.SpMM, (MATRIX, 2, "max", "segments"), [(4, 2), (MATRIX.nnz,)]),
    "vector": (ops.SpMM, (MATRIX, 1), [(4,), (MATRIX.nnz,)]),
    "no_entries": (ops.SpMM, (scipy.sparse.csr_array((3, 4)), 1), [(4, 1), (0,)]),
    "pool": (ops.SparsePool, (SITES, 6, 6, 2), [(3, 6)]),
    "softmax": (ops.EdgeSoftmax, (MATRIX,), [(MATRIX.nnz, 5)]),
    "softmax_vector": (ops.EdgeSoftmax, (MATRIX,), [(MATRIX.nnz,)]),
    "rope": (ops.RoPE, ([0, 3, 4], 2, 4), [(4, 2, 4), (9, 2), (3, 2)]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported"


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", CASES)
def test_a_loaded_plan_gives_the_same(rng, path, name, target):
    operator, arguments, shapes = CASES[name]
    plan = operator(*arguments, target=target)
    plan.export(path)
    loaded, operands = load(path), [put(integers(rng, *shape), target) for shape in shapes]
    for count in {len(shapes), len(shapes) - plan._optional_inputs}:
        expected = fetch(plan(*operands[:count]))
        assert_array_equal(fetch(loaded(*operands[:count])), expected, strict=True)
    out = put(np.full((*expected.shape, 2), np.nan, "float32"), target)[..., 0]
    assert loaded(**dict(zip(plan._inputs[:count], operands, strict=False)), out=out) is out
    assert_array_equal(fetch(out), expected)
    if name == "rope":
        assert_array_equal(fetch(loaded.backward(*operands)), fetch(plan.backward(*operands)))
        with pytest.raises(st.InputError, match="sin has 2 rows, but needs 3"):
            loaded(*operands[:2], operands[2][:2])
    if name in ("pool", "sparse_conv"):
        assert_array_equal(loaded.out_coords, plan.out_coords)
        assert loaded.out_shape == plan.out_shape


def test_a_loaded_plan_checks_its_arguments(path):
    ops.SpMM(MATRIX, 2, "max", "segments").export(path)
    loaded, x = load(path), np.ones((4, 2), "float32")
    assert isinstance(loaded(torch.tensor(x)), torch.Tensor)
    for call, cause in [
        (lambda: loaded(x.T), r"X has shape \(2, 4\), but expected \(4, 2\)"),
        (lambda: loaded(x.astype("float64")), "X has dtype float64"),
        (lambda: loaded(x, out=x), "shares memory|overlap"),
        (lambda: loaded(values=x), "takes X, values, out"),
        (lambda: loaded(x, X=x), "takes X, values, out"),
    ]:
        with pytest.raises(st.InputError, match=cause):
            call()


def test_a_kernel_and_a_plan_run_with_no_tvm_scipy_or_compiler(tmp_path):
    matrix = MATRIX.tocsr()
    kernel = st.build(KERNELS["spmm_csr"].func)
    kernel.export(tmp_path / "open")
    kernel.bind(W=matrix).export(tmp_path / "bound")
    ops.SpMM(matrix, 2, "max", "segments").export(tmp_path / "plan")
    structure = [matrix.indptr.tolist(), matrix.indices.tolist()]
    code = f"""
import sys
sys.modules.update(tvm=None, scipy=None, torch=None)
import numpy as np
from sparsetir.runtime import load
x, y, z = np.ones((3, 4, 2), "float32")
load("bound")(x, y)
load("open")(np.float32({matrix.data.tolist()}), x, z, *map(np.int32, {structure}))
print([y[:, 0].tolist(), z[:, 0].tolist(), load("plan")(x)[:, 0].tolist()])
"""
    env = {"PATH": "", "SPARSETIR_CACHE_DIR": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    dense = matrix.toarray()
    assert json.loads(done.stdout) == [dense.sum(1).tolist()] * 2 + [dense.max(1).tolist()]


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(members["manifest.json"]))
    with zipfile.ZipFile(other := path.with_name("changed"), "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return other


def test_files_that_cannot_run_here(path):
    st.build(KERNELS["spmm_csr"].func).export(path)
    for needs, cause in [
        ({"machine": "riscv64"}, "built for riscv64"),
        ({"instruction_sets": ["avx1024"]}, "with avx1024, which this one lacks"),
        ({"arch": "sm_35"}, "no GPU|built for sm_35"),
    ]:
        with pytest.raises(st.ToolchainError, match=cause):
            load(rewritten(path, lambda m, needs=needs: m["kernel"]["needs"].update(needs)))
    with pytest.raises(st.InputError, match="version 2, but this release reads version 1"):
        load(rewritten(path, lambda manifest: manifest.update(version=2)))
    whole = path.read_bytes()
    for damaged in (b"", whole[:-40], whole[:900] + bytes(64) + whole[964:]):
        path.write_bytes(damaged)
        with pytest.raises(st.InputError, match="is damaged"):
            load(path)
    with pytest.raises(st.InputError, match="cannot be read: No such file"):
        load(path.with_name("missing"))


@pytest.mark.parametrize(
    ("arch", "fits"), [("sm_80", True), ("sm_86", True), ("sm_89", False), ("sm_90", False)]
)
def test_which_architectures_a_card_takes(monkeypatch, arch, fits):
    card = {"is_available": True, "get_device_capability": (8, 6), "get_device_name": "A10"}
    for name, answer in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    if fits:
        assert hardware.require(hardware.needs_of(arch)) is None
        return
    with pytest.raises(st.ToolchainError, match=f"built for {arch}, but the GPU, A10, is sm_86"):
        hardware.require(hardware.needs_of(arch))


def test_exporting_for_another_machines_card(path):
    ops.SpMM(MATRIX.tocsr(), 2, format="csr", target="cuda", arch="sm_80").export(path)
    with zipfile.ZipFile(path) as archive:
        calls = json.loads(archive.read("manifest.json"))["calls"]
    assert [call["steps"][0]["kernel"]["needs"]["arch"] for call in calls] == ["sm_80"] * 2


def test_a_failed_export_leaves_the_old_file(path):
    path.write_text("old")
    kernel = st.build(KERNELS["spmm_csr"].func)
    with pytest.raises(st.InputError, match="output Y is bound"):
        kernel.bind(Y=np.zeros((2, 2), "float32")).export(path)
    with pytest.raises(st.InputError, match="cannot be written"):
        kernel.export(path / "below")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]
