import runpy
from pathlib import Path

import pytest

import sparsetir as st
from sparsetir.cli import _doctor, main

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "spmm_csr.py")


def test_show_prints_each_stage(capsys):
    first = runpy.run_path(EXAMPLE)["spmm"]
    second = st.lower_sparse_iter(first)
    for stage, func in zip("123", [first, second, st.lower_sparse_buffer(second)], strict=True):
        assert main(["show", f"{EXAMPLE}:spmm", "--stage", stage]) == 0
        assert capsys.readouterr().out.strip() == func.script().strip()
    assert main(["show", f"{EXAMPLE}:for_gpu", "--stage", "cuda"]) == 0
    assert "__global__" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (EXAMPLE, "expected FILE.py:FUNC"),
        ("missing.py:f", "no such file"),
        (f"{EXAMPLE}:gemm", "its kernels are: spmm"),
        (f"{EXAMPLE}:FEAT", "must give a kernel"),
        (f"{EXAMPLE}:for_cpu", "at stage 2 already"),
        ("bad.py:f", "bad.py, line 2: ZeroDivisionError"),
    ],
)
def test_show_names_the_cause(tmp_path, monkeypatch, capsys, kernel, cause):
    monkeypatch.chdir(tmp_path)
    Path("bad.py").write_text("print('noise')\n1 / 0\n")
    assert main(["show", kernel, "--stage", "1"]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out


def findings(capsys):
    lines = (line.split(None, 2) for line in capsys.readouterr().out.splitlines())
    return {name: (state, text) for name, state, text in lines}


def test_doctor_runs_the_targets(capsys):
    assert main(["doctor"]) == 0
    found = findings(capsys)
    assert {found[name][0] for name in ("TVM", "OpenMP", "cache", "cpu", "cuda-sim")} == {"ok"}


def test_doctor_says_how_to_mend_faults(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path / "file"))
    assert main(["doctor"]) == 1
    found = findings(capsys)
    assert [found[name][0] for name in ("g++", "cache", "cpu")] == ["FAULT", "FAULT", "skipped"]
    assert "Install g++" in found["g++"][1]
    assert "Set SPARSETIR_CACHE_DIR" in found["cache"][1]


def test_a_trial_that_dies_is_a_fault(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(st.ToolchainError, match="ended with status 1"):
        _doctor._trial("cpu")
