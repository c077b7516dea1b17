import re
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from sparsetir.bench._case import Case
from sparsetir.bench._device import Device
from sparsetir.bench._spmm import add_peers, reference
from sparsetir.cli import main

MATRIX = scipy.sparse.csr_array(np.float32([[0, 2, 3], [0, 0, 0], [5, 0, -7], [0, 0, 0]]))


@pytest.fixture
def file(tmp_path):
    scipy.io.mmwrite(tmp_path / "a.mtx", MATRIX)
    return str(tmp_path / "a.mtx")


def table(output):
    headings, *rows = (re.split("  +", line) for line in output.split("\n\n")[1].splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_every_peer_computes_the_product_from_the_same_memory():
    device = Device.open("cpu")
    dense = device.put(np.ones((3, 5), np.float32))
    case = Case(reference(MATRIX, dense), list)
    add_peers(case, MATRIX, None, dense, device)
    calls = case.peers
    assert list(calls) == ["scipy", "torch.sparse", "embedding_bag", "dense"]
    dense.copy_(torch.arange(15).reshape(3, 5))
    expected = reference(MATRIX, dense.numpy())
    for variants in calls.values():
        for call in variants:
            assert expected.mismatch(device.to_numpy(call())) is None


def test_cpu(file, capsys):
    assert main(["bench", "spmm", file, "--feat", "1", "33"]) == 0
    output = capsys.readouterr().out
    rows = table(output)
    assert [(row["feat"], row["check"]) for row in rows] == [("1", "ok"), ("33", "ok")]
    peers = ["scipy", "torch.sparse", "embedding_bag", "dense"]
    assert list(rows[0])[5:] == ["sparsetir", *peers, "speedup"]
    assert "geometric mean" in output


def test_cpu_without_torch(file, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "spmm", "--feat", "8", "--target", "cpu", file]) == 0
    [row] = table(capsys.readouterr().out)
    assert list(row)[5:] == ["sparsetir", "scipy", "speedup"]


def test_simulator_on_the_generated_graph(capsys):
    assert main(["bench", "spmm", "--target", "cuda-sim"]) == 0
    [row] = table(capsys.readouterr().out)
    assert list(row) == ["matrix", "rows", "nnz", "feat", "check"]
    assert (row["matrix"], row["check"]) == ("power-law", "ok")


def test_wrong_result_gives_status_1(file, capsys, monkeypatch):
    monkeypatch.setattr(
        "sparsetir.bench._spmm.reference", lambda matrix, dense: reference(2 * matrix, dense)
    )
    assert main(["bench", "spmm", file, "--feat", "8"]) == 1
    assert table(capsys.readouterr().out)[0]["check"] == "FAILED"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu(file, capsys):
    assert main(["bench", "spmm", file, "--feat", "32", "--target", "cuda"]) == 0
    [row] = table(capsys.readouterr().out)
    assert list(row)[5:] == ["sparsetir", "cuSPARSE", "embedding_bag", "dense", "speedup"]


def test_missing_gpu_suggests_the_simulator(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "spmm", "--target", "cuda"]) == 2
    assert "--target cuda-sim" in capsys.readouterr().err
