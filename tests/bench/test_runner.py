import numpy as np
import pytest
import torch

from sparsetir.bench._case import Case, Entry
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._runner import Options, run_benchmark


@pytest.fixture(autouse=True)
def scripted_clock(monkeypatch):
    monkeypatch.setattr(Device, "seconds", lambda self, call, repeats: call.cost * repeats)


def contender(milliseconds, value=1):
    def call():
        return np.float32([value])

    call.cost = milliseconds / 1e3
    return call


def entry(labels, case, title=""):
    return Entry(labels, lambda: case, title)


def run(target, options=None, **ours):
    reference = Reference(np.ones(1), np.zeros(1))
    peers = {"slow": [contender(1500)], "fast": [contender(9), contender(4)]}
    cases = [
        entry({"matrix": name, "nnz": 1200}, Case(reference, call, peers))
        for name, call in ours.items()
    ]
    return run_benchmark("demo", lambda *arguments: cases, [], [], target, options)


def test_table_compares_with_the_best_variant_of_the_best_peer(capsys):
    assert run("cpu", first=contender(0.5), second=contender(8))
    assert capsys.readouterr().out.splitlines()[2:] == [
        "matrix    nnz  check  sparsetir          slow           fast  speedup",
        "first   1,200     ok      0.500  1500 (3000x)   4.00 (8.00x)    8.00x",
        "second  1,200     ok       8.00   1500 (188x)  4.00 (0.500x)    0.50x",
        "",
        "Times are medians, in milliseconds. In brackets is a peer's time over ours.",
        "Speedup over the fastest peer: geometric mean 2.00x, minimum 0.50x.",
    ]


def test_table_as_markdown(capsys):
    assert run("cpu", Options(markdown=True), **{"a|b": contender(2)})
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "| matrix | nnz | check | sparsetir | slow | fast | speedup |",
        "|---|--:|--:|--:|--:|--:|--:|",
        "| a\\|b | 1,200 | ok | 2.00 | 1500 (750x) | 4.00 (2.00x) | 2.00x |",
    ]


def test_wrong_result_fails_and_earns_no_time(capsys):
    assert not run("cpu", bad=contender(1, value=2), good=contender(1))
    printed = capsys.readouterr()
    assert printed.out.splitlines()[3].split() == ["bad", "1,200", "FAILED", "-", "-", "-", "-"]
    assert "geometric mean" not in printed.out
    assert "check failed: matrix bad, nnz 1200: 1 of 1 values are wrong" in printed.err


def test_a_case_that_raises_costs_only_its_row(capsys):
    assert not run("cpu", first=contender(1), broken=lambda: 1 / 0, last=contender(1))
    printed = capsys.readouterr()
    assert [line.split()[2] for line in printed.out.splitlines()[3:6]] == ["ok", "FAILED", "ok"]
    assert "matrix broken, nnz 1200: ZeroDivisionError" in printed.err


def test_a_result_that_is_left_unwritten_fails(capsys):
    def forgetful():
        torch.ones(1)
        return torch.empty(1)

    assert not run("cpu", forgetful=forgetful)
    assert "[0] is nan" in capsys.readouterr().err


def test_simulator_prints_no_time(capsys):
    assert run("cuda-sim", first=contender(1))
    assert capsys.readouterr().out.splitlines()[2:] == [
        "matrix    nnz  check",
        "first   1,200     ok",
    ]


def test_missing_and_wrong_peers_are_reported(capsys):
    def broken():
        raise RuntimeError("no compiler\nat all")

    reference = Reference(np.ones(1), np.zeros(1))
    alone = Case(reference, contender(1))
    alone.add_peer("broken", lambda: [broken])
    beside = Case(reference, contender(1), {"sloppy": [contender(2, value=3)]})
    entries = [entry({"matrix": "a"}, alone, "Alone"), entry({"matrix": "b"}, beside)]
    assert run_benchmark("demo", lambda *arguments: entries, [], [], "cpu")
    sections = capsys.readouterr().out.split("\n\n")
    assert sections[1:3] == ["Alone", "matrix  check  sparsetir\na          ok       1.00"]
    assert sections[4].split()[-3:] == ["2.00", "(2.00x)", "2.00x"]
    assert sections[-1].splitlines() == [
        "broken could not run here: RuntimeError: no compiler",
        "sloppy is timed, but its result fails the check.",
    ]
