import pytest

from sparsetir import InputError
from sparsetir.io import load_matrix


@pytest.fixture
def load(tmp_path):
    """Writes text or bytes to a file and loads it."""

    def write_and_load(content, name="a.mtx", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_matrix(path, **options)

    return write_and_load


@pytest.fixture
def refusal(load, tmp_path):
    """The message with which a file is refused, after the file's name."""

    def message(content, name="a.mtx", **options):
        with pytest.raises(InputError) as caught:
            load(content, name, **options)
        assert str(caught.value).startswith(str(tmp_path / name))
        return str(caught.value).removeprefix(str(tmp_path / name))

    return message
