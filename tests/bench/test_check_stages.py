import sys

import pytest

from tests import gpu_check


@pytest.mark.parametrize(
    ("script", "seconds", "status", "outcome"),
    [
        ("pass", 60, 0, "passed"),
        ("exit(1)", 60, 1, "FAILED"),
        ("exit(3)", 60, 3, "cut short"),
        ("time.sleep(60)", 1, 3, "cut short"),
        ("print('a race'); time.sleep(60)", 2, 1, "FAILED"),
    ],
)
def test_a_stage_decides_the_status_and_the_next_still_runs(
    tmp_path, monkeypatch, script, seconds, status, outcome
):
    def stage_of(code):
        command = [sys.executable, "-uSc", f"import time; from sys import exit; {code}"]
        return lambda stage, scratch: stage.run("it", command, 3, ["a race"])

    monkeypatch.setattr(gpu_check.torch.cuda, "is_available", lambda: True)
    stages = {"first": (stage_of(script), seconds), "last": (stage_of("print('done')"), 60)}
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    options = f"--stages first last --budget {seconds + 60} --results {tmp_path}"
    assert gpu_check.main(options.split()) == status
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    assert [line[:9].strip() for line in lines] == [outcome, "passed"]
    assert "done" in (tmp_path / "last.log").read_text()
