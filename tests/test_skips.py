import os
import shutil
import subprocess
import sys
from pathlib import Path

FILES = {
    "test_module.py": "import pytest\npytest.importorskip('no_such_package')",
    "test_each.py": """
import pytest
def test_gpu(): pytest.skip("needs a GPU")
def test_data(): pytest.skip("no data")
@pytest.mark.skipif(True, reason="too slow")
def test_marked(): pass
""",
}


def test_in_ci_only_the_want_of_a_gpu_skips(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", tmp_path]
    done = subprocess.run(command, env={**os.environ, "CI": "true"}, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 2 errors" in done.stdout
    assert "a test may not skip in CI: no data" in done.stdout
