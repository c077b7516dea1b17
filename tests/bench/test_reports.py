import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

from sparsetir.bench import _gpu_clock, _limits
from sparsetir.bench._case import Case, Entry, Setup, Work
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._matrices import block_sparse, pruned_weights
from sparsetir.bench._patterns import as_blocks
from sparsetir.bench._runner import Options, run_benchmark
from sparsetir.bench._spmm import reference
from sparsetir.cli import main


def case(name, ours, peer, work):
    calls = [lambda: np.float32([1]) for _ in range(2)]
    calls[0].cost, calls[1].cost = ours, peer
    right, setup = Reference(np.ones(1), np.zeros(1)), Setup(0.0105, 1.0, False)
    made = Case(right, calls[0], {"peer": calls[1:]}, work=work, setup=setup)
    return Entry({"matrix": name}, lambda: made)


def test_shares_and_payback_are_printed_and_saved(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(Device, "seconds", lambda self, call, repeats: call.cost * repeats)
    cases = [
        case("a", 2e-3, 3e-3, Work(10**6, 10**6)),
        case("$_$", 4e-3, 1e-3, Work(10**5, 4 * 10**6)),
    ]
    options = Options(json=str(tmp_path / "a.json"), plot=str(tmp_path / "a.svg"))
    assert run_benchmark("demo", lambda *arguments: cases, [], [], "cpu", options)
    assert capsys.readouterr().out.split("\n\n")[3].splitlines() == [
        "matrix    GB/s  GFLOP/s   limit  share  plan ms  compile ms  cache  payback  +compile",
        "a        0.500    0.500  memory  50.0%     10.5        1000   cold       11     1,011",
        "$_$     0.0250     1.00     FMA  25.0%     10.5        1000   cold    never     never",
    ]
    record = json.loads((tmp_path / "a.json").read_text())
    assert (record["version"], record["versions"]["numpy"]) == (1, np.__version__)
    assert record["cases"][0]["ratios"] == {"peer": pytest.approx(1.5)}
    assert record["cases"][0]["payback_calls"] == {"plan": 11, "plan_and_compile": 1011}
    assert "1.50" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--json no/a.json", "cannot write 'no/a.json'"),
        ("--plot no/a.png", "cannot write 'no/a.png'"),
        ("--plot a.txt", "ends in .png"),
        ("--plot a.png --target cuda-sim", "measures none"),
        ("a.npz --json ./a.npz", "names that file twice"),
        ("a.npz --generate blocks", "not both"),
        ("a.npz --json a.json", "a.npz"),
    ],
)
def test_refusal_leaves_no_file(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "spmm", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert (printed.out, list(tmp_path.iterdir())) == ("", [])


def test_missing_matplotlib_is_found_before_timing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "spmm", "--plot", "a.png"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_limits_count_reads_writes_and_both_flops(monkeypatch):
    monkeypatch.setitem(_limits._COPIED_BYTES, "cpu", 4000)
    monkeypatch.setattr(Device, "seconds", lambda self, call, repeats: (call(), 2.0)[1])
    assert _limits.measure_limits(Device.open("cpu")) == _limits.Limits(4000, 512**3)


def test_gpu_clock_flushes_for_longer_than_the_launch_and_outside_the_events(monkeypatch):
    log = []
    event = SimpleNamespace(
        record=lambda: log.append("event"), synchronize=list, elapsed_time=lambda end: 1.0
    )
    cuda = SimpleNamespace(
        Event=lambda enable_timing: event,
        synchronize=list,
        current_device=int,
        get_device_properties=lambda index: SimpleNamespace(L2_cache_size=1),
    )
    buffer = SimpleNamespace(sum=lambda: log.append("flush"))
    clock = _gpu_clock.GpuClock(SimpleNamespace(cuda=cuda, zeros=lambda size, device: buffer))
    log.clear()
    ticks = SimpleNamespace(perf_counter=iter([0, 1.4e-3]).__next__)
    monkeypatch.setattr(_gpu_clock, "time", ticks)
    assert clock.seconds(lambda: log.append("call"), 2) == 2e-3
    assert log == ["call", *2 * (4 * ["flush"] + ["event", "call", "event"])]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_check_allows_one_rounding_and_no_lost_entry(dtype):
    matrix = scipy.sparse.csr_array(np.ones((2, 300), np.float32))
    dense = (2 * torch.rand(300, 16, generator=torch.Generator().manual_seed(0)) - 1).to(dtype)
    expected = reference(matrix, dense)
    assert expected.mismatch(dense.float().sum(0).expand(2, -1).to(dtype)) is None
    assert "are wrong" in expected.mismatch(dense[1:].float().sum(0).expand(2, -1).to(dtype))


def test_generated_weights_keep_a_tenth_and_only_blocks_count_as_blocks():
    blocks, pruned = block_sparse(1024), pruned_weights(1024)
    assert [x.nnz / 1024**2 for x in (blocks, pruned)] == pytest.approx([0.1, 0.1], abs=0.02)
    found = as_blocks(blocks)
    assert found.data.shape[1:] == (32, 32)
    assert (
        scipy.sparse.bsr_array((found.data, found.indices, found.indptr), found.shape) != blocks
    ).nnz == 0
    assert as_blocks(pruned) is None
