import subprocess
import sys

import pytest

import sparsetir
from sparsetir.cli import main


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--version", f"sparsetir {sparsetir.__version__}"),
        ("--help", "bench"),
        ("bench spmm --help", "--target"),
    ],
)
def test_help_and_version_import_nothing_heavy(arguments, expected):
    done = python("-X", "importtime", "-m", "sparsetir", *arguments.split())
    assert done.returncode == 0
    assert expected in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "sparsetir.cli" in imported
    assert not imported & {"tvm", "tvm_ffi", "torch", "numpy", "scipy"}


def test_bad_file_gives_one_line(tmp_path):
    path = tmp_path / "short.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1\n")
    done = python("-m", "sparsetir", "bench", "spmm", path, "--target", "cuda-sim")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        f"sparsetir: error: {path}, line 3: the file is cut short: "
        "the header declares 2 entries, but it ends after 1\n"
    )


@pytest.mark.parametrize(
    ("error", "status", "printed"),
    [
        (sparsetir.ToolchainError("failed:\n\n  why"), 2, "sparsetir: error: failed: why\n"),
        (MemoryError("Wanted 9 TiB"), 2, "sparsetir: error: out of memory. Wanted 9 TiB\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_print_no_traceback(monkeypatch, capsys, error, status, printed):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("sparsetir.bench._runner.run_benchmark", fail)
    assert main(["bench", "spmm"]) == status
    assert capsys.readouterr().err == printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["bench"], "required: OPERATOR"),
        (["bench", "gemm"], "invalid choice"),
        (["bench", "spmm", "--target", "tpu"], "invalid choice"),
        (["bench", "spmm", "--feat", "0"], "'0' is not an integer from 1"),
        (["bench", "spmm", "--feat", "8", __file__], "put files before --feat"),
    ],
)
def test_wrong_usage(capsys, arguments, cause):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2
    assert cause in capsys.readouterr().err
