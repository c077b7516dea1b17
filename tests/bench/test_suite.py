"""The suite, planned on the spot and from a folder where only NumPy and torch can be imported."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from sparsetir._toolchain.compilers import find_cuda_tool
from sparsetir.backend.cuda.executors import compiling_on_first_call
from sparsetir.bench._device import Device
from sparsetir.bench._suite import ARCHIVE, structures
from sparsetir.bench._suite.export import export
from sparsetir.bench._suite.jobs import Job, all_jobs
from sparsetir.bench._suite.packing import Packer, Unpacker
from sparsetir.bench._suite.plans import planned
from sparsetir.bench._suite.trial import Trials, _peers, _shared_part
from sparsetir.cli import main
from sparsetir.runtime import archive
from sparsetir.runtime.signature import Signature

SPMM = Job("spmm", "graph", "bfloat16", {"feat": 8}, ({"format": "csr"},))
SOFTMAX = Job("softmax", "graph", "float32", {"heads": 2}, backward=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite")
    export(path, [SPMM, SOFTMAX])
    return path


def run(folder, place, *options, where=("--simulate",)):
    return python(place, folder / "run.py", *where, "--workers", "1", *options)


def python(place, *arguments):
    for name in ("tvm", "tvm_ffi", "scipy", "ml_dtypes"):
        (place / f"{name}.py").write_text("raise ImportError('not installed')")
    command, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": str(place)}
    return subprocess.run(command, cwd=place, env=environment, capture_output=True, text=True)


def saved(place):
    results = json.loads((place / "results.json").read_text())
    return results, [case["status"] for case in results["cases"]]


def members_of(folder):
    with zipfile.ZipFile(folder / ARCHIVE) as stored:
        members = {name: stored.read(name) for name in stored.namelist()}
    return json.loads(members.pop("manifest.json")), members


def test_the_command_passes_in_the_simulator(folder, tmp_path):
    done = run(folder, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results, statuses = saved(tmp_path)
    assert (results["format"], statuses) == ("sparsetir-bench", ["ok", "ok"])
    assert list(folder.glob("apache_tvm_ffi-*/licenses/LICENSE"))


def test_a_wrong_result_or_a_crash_does_not_end_the_run(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    manifest, members = members_of(folder)
    (right,) = manifest["jobs"][1]["variants"]
    recording = right["recording"]
    unwritten = right | {"recording": recording | {"steps": recording["steps"][:1]}}
    source = recording["steps"][0]["kernel"]["source"]
    members["crash.txt"] = members[source] + b"\nstatic int crash = (__builtin_trap(), 0);\n"
    crashing = json.loads(json.dumps(right).replace(source, "crash.txt"))
    manifest["jobs"][1]["variants"] = [unwritten, crashing, right]
    manifest["jobs"][1]["job"]["variants"] *= 3
    with zipfile.ZipFile(copy / ARCHIVE, "w") as stored:
        for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
            stored.writestr(name, data)
    done = run(copy, tmp_path, "--only", "softmax")
    assert (done.returncode, saved(tmp_path)[1]) == (1, ["wrong", "failed", "ok"]), done.stderr
    assert "result 1: " in done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_command_passes_on_a_gpu(folder, tmp_path):
    done = run(folder, tmp_path, where=())
    assert (done.returncode, saved(tmp_path)[1]) == (0, ["ok", "ok"]), done.stderr


@pytest.mark.parametrize(
    "name", ["sddmm-graph-float32-small", "gat-subgraph-weights-float32-backward-small"]
)
def test_a_job_is_planned_on_the_spot(name, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", int)
    (job,) = (job for job in all_jobs() if job.name == name)
    row = Trials(None, "cuda-sim", True).run(job, len(job.choices) - 1)
    assert (row.status, row.mismatch) == ("ok", None)
    assert "candidate" not in row.labels["variant"]


@pytest.mark.parametrize("operator", ["spmm", "sddmm", "attention", "rgcn", "conv"])
def test_a_peer_does_the_job_of_the_formula(operator):
    job = next(job for job in all_jobs() if job.operator == operator)
    with compiling_on_first_call():
        slots = planned(job, {}, "cuda-sim").slots
    device = Device("cpu", torch, "")
    operands, case = _shared_part(job, slots, device)
    first_peer, *_ = _peers(job, operands, device).values()
    assert {case.reference.mismatch(call()) for call in first_peer()} == {None}


def test_a_spent_budget_still_saves_the_results(folder, tmp_path):
    assert run(folder, tmp_path, "--budget", "0").returncode == 3
    assert saved(tmp_path)[1] == ["skipped", "skipped"]


def test_an_unknown_name_is_refused(folder, tmp_path):
    done = run(folder, tmp_path, "--only", "gemm")
    assert done.returncode == 2
    assert SPMM.name in done.stderr


def test_the_folder_builds_and_loads_a_kernel_with_its_own_tvm_ffi(folder, tmp_path):
    find_cuda_tool("nvcc")
    manifest, members = members_of(folder)
    kernel = manifest["jobs"][1]["variants"][0]["recording"]["steps"][0]["kernel"]
    count = len(Signature.from_json(json.dumps(kernel["signature"])).slots)
    # With no rows, nothing is launched.
    script = f"""
import sys
sys.path.insert(0, {str(folder)!r})
from sparsetir.backend.cuda.executors import GpuExecutor
executor = GpuExecutor({members[kernel["source"]].decode()!r}, "sm_90")
executor.run([0] * {count})
executor.run([0, 0.5] + [0] * {count - 2})
"""
    assert "Mismatched type on argument #1" in python(tmp_path, "-c", script).stderr


@pytest.mark.parametrize(
    "array",
    [
        np.arange(-5000, 5000, dtype=np.int32).reshape(100, 100) * 7,
        np.array([2**63 - 1, -(2**63), 0] * 9),
        np.array([0.5, -np.inf], np.float16),
        np.empty((0, 3), np.float32),
    ],
)
def test_packing_keeps_an_array(tmp_path, array):
    with archive.writing(tmp_path / "packed", kind=Packer) as writer:
        described = writer.array(array)
    with zipfile.ZipFile(tmp_path / "packed") as stored:
        np.testing.assert_array_equal(Unpacker(stored, None).array(described), array, strict=True)


def test_cases_have_names_of_their_own_and_small_graphs_have_a_hub_and_empty_rows():
    names = [case.name for case in all_jobs()]
    assert len(set(names)) == len(names)
    lengths = np.bincount(structures.generate("graph", False)["rows"])
    assert lengths.min() == 0 and lengths.max() > 64


def test_a_folder_of_other_files_is_refused(tmp_path, capsys):
    (tmp_path / "run.py").write_text("mine")
    assert main(["bench", "--export", str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err
    assert (tmp_path / "run.py").read_text() == "mine"
