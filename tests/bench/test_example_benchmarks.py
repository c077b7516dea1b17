import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "benchmarks"


@pytest.mark.parametrize(
    "name",
    [
        "spmm",
        "spmm_tensor_cores",
        "block_sparse",
        "sddmm",
        "rgcn",
        "sparse_convolution",
        "attention",
    ],
)
def test_example_passes_its_check(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--target", "cuda-sim"])
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert caught.value.code == 0
    assert " ok\n" in capsys.readouterr().out
