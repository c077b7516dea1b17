"""Runs every example. Each has a ``main(rows)`` that checks its own results."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


def test_examples_are_found():
    assert EXAMPLES


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example(example, capsys):
    runpy.run_path(str(example))["main"](rows=50)
    assert "matches" in capsys.readouterr().out
