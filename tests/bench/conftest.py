import pytest

from sparsetir.bench._limits import Limits


@pytest.fixture(autouse=True)
def known_limits(monkeypatch):
    """Measuring them takes a second in every run."""
    monkeypatch.setattr("sparsetir.bench._runner.measure_limits", lambda device: Limits(1e9, 4e9))
