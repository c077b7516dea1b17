"""The folder of `sparsetir bench --export`, run where only NumPy and torch can be imported."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest

from sparsetir._toolchain.compilers import find_cuda_tool
from sparsetir.bench._bundle import ARCHIVE, FFI, structures
from sparsetir.bench._bundle.cases import Case, all_cases
from sparsetir.bench._bundle.export import export
from sparsetir.bench._bundle.packing import Packer, Unpacker
from sparsetir.bench._bundle.worker import _serve
from sparsetir.cli import main
from sparsetir.errors import ToolchainError
from sparsetir.runtime import archive
from sparsetir.runtime.signature import Signature

pytest.importorskip("torch")

SPMM = Case("spmm", "graph", "bfloat16", {"feat": 8}, ({"format": "csr"},))
SOFTMAX = Case("softmax", "graph", "float32", {"heads": 2}, backward=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle")
    export(path, [SPMM, SOFTMAX])
    return path


def run(folder, place, *options):
    for name in ("tvm", "tvm_ffi", "scipy", "ml_dtypes"):
        (place / f"{name}.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, folder / "run.py", "--simulate", *options]
    environment = {**os.environ, "PYTHONPATH": str(place)}
    return subprocess.run(command, cwd=place, env=environment, capture_output=True, text=True)


def saved(place):
    results = json.loads((place / "results.json").read_text())
    return results, [each["status"] for case in results["cases"] for each in case["variants"]]


def members_of(folder):
    with zipfile.ZipFile(folder / ARCHIVE) as stored:
        members = {name: stored.read(name) for name in stored.namelist()}
    return json.loads(members.pop("manifest.json")), members


def test_the_command_passes_in_the_simulator(folder, tmp_path):
    done = run(folder, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results, statuses = saved(tmp_path)
    assert (results["version"], results["is_complete"], statuses) == (1, True, ["ok", "ok"])
    assert (folder / FFI / "LICENSE").is_file()


def test_a_wrong_result_or_a_crash_does_not_end_the_run(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    manifest, members = members_of(folder)
    (right,) = manifest["cases"][1]["variants"]
    recording = right["recording"]
    unwritten = right | {"recording": recording | {"steps": recording["steps"][:1]}}
    source = recording["steps"][0]["kernel"]["source"]
    members["crash.txt"] = members[source] + b"\nstatic int crash = (__builtin_trap(), 0);\n"
    crashing = json.loads(json.dumps(right).replace(source, "crash.txt"))
    manifest["cases"][1]["variants"] = [unwritten, crashing, right]
    with zipfile.ZipFile(copy / ARCHIVE, "w") as stored:
        for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
            stored.writestr(name, data)
    done = run(copy, tmp_path, "--only", "softmax")
    assert (done.returncode, saved(tmp_path)[1]) == (1, ["wrong", "failed", "ok"]), done.stderr
    assert "of result 1 are wrong" in done.stdout


def test_a_peer_that_breaks_the_gpu_asks_for_a_new_process(folder, monkeypatch):
    peers = {"cuSPARSE": Mock(side_effect=RuntimeError("an illegal memory access"))}
    monkeypatch.setattr("sparsetir.bench._bundle.job.Job.peers", lambda self: peers)
    monkeypatch.setattr("sparsetir.bench._bundle.trials.Trials.is_usable", lambda self: False)
    entry = members_of(folder)[0]["cases"][0]
    pipe = Mock(recv=Mock(side_effect=[("peer", (entry,)), EOFError]))
    _serve(pipe, folder, True)
    (answer,) = pipe.send.call_args.args
    assert (answer["status"], answer.get("is_usable")) == ("failed", False)
    assert "an illegal memory access" in answer["error"]


def test_a_spent_budget_still_saves_the_results(folder, tmp_path):
    assert run(folder, tmp_path, "--budget", "0").returncode == 3
    results, statuses = saved(tmp_path)
    assert (results["is_complete"], statuses) == (False, ["skipped", "skipped"])


def test_an_unknown_name_is_refused(folder, tmp_path):
    done = run(folder, tmp_path, "--only", "gemm")
    assert done.returncode == 2
    assert SPMM.name in done.stderr


def test_nvcc_builds_a_library_that_ctypes_can_call(folder):
    try:
        find_cuda_tool("nvcc")
    except ToolchainError:
        pytest.skip("needs nvcc")
    manifest, members = members_of(folder)
    kernel = manifest["cases"][1]["variants"][0]["recording"]["steps"][0]["kernel"]
    count = len(Signature.from_json(json.dumps(kernel["signature"])).slots)
    # With no rows, nothing is launched. This process has another copy of tvm_ffi loaded.
    script = f"""
import pathlib, sys
from sparsetir.bench._bundle.executors import OnGpu
executor = OnGpu(sys.stdin.read(), "sm_90", pathlib.Path("{FFI}").resolve())
executor.set_stream(0, 0)
executor.run([0] * {count})
executor.run([0, 0.5] + [0] * {count - 2})
"""
    command, source = [sys.executable, "-c", script], members[kernel["source"]]
    done = subprocess.run(command, cwd=folder, input=source, capture_output=True)
    assert b"the kernel failed: Mismatched type on argument #1" in done.stderr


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
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)
    lengths = np.bincount(structures.generate("graph", False)["rows"])
    assert lengths.min() == 0 and lengths.max() > 64


def test_a_folder_of_other_files_is_refused(tmp_path, capsys):
    (tmp_path / "run.py").write_text("mine")
    assert main(["bench", "--export", str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err
    assert (tmp_path / "run.py").read_text() == "mine"
