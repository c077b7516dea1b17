"""Runs the Python blocks of the README and the docs.

The blocks of a page run in order, as one module, in an empty folder. A block is left out when the
line above it is a comment with the reason: ``<!-- not run: needs a GPU -->``.
"""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

import sparsetir as st

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"^(?P<not_run> *<!-- not run: .+ -->\n+)?"
    r" *(?P<fence>`{3,})(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *(?P=fence) *$",
    re.MULTILINE,
)


def code_of(markdown):
    """The runnable code. It keeps its line numbers, so that a traceback points into the page."""
    code = ""
    for block in _BLOCK.finditer(markdown):
        if block["language"] == "python" and not block["not_run"]:
            gap = markdown.count("\n", 0, block.start("code")) - code.count("\n")
            code += "\n" * gap + textwrap.dedent(block["code"])
    return code


def run_page(page, folder):
    # TVMScript reads a function's text from its file.
    module = folder / f"{page.stem}_md.py"
    module.write_text(code_of(page.read_text("utf-8")), "utf-8")
    return runpy.run_path(str(module), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, tmp_path)


def test_only_unmarked_python_runs_and_lines_keep_their_numbers():
    lines = ["```python", "a = 1", "```", "<!-- not run: needs a GPU -->", "```python", "b = 2"]
    lines += ["```", "```sh", "make", "```", "- An item", "  ```python", "  c = 3", "  ```"]
    code = code_of("\n".join(lines)).splitlines()
    assert {n: line for n, line in enumerate(code, 1) if line} == {2: "a = 1", 13: "c = 3"}


def test_a_faulty_example_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nimport sparsetir as st\n```\n\n```python\nst.build(3)\n```\n")
    with pytest.raises(st.ProgramError):
        run_page(page, tmp_path)
