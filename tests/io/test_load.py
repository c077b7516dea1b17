import gzip
import io
import os
import tarfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from sparsetir import InputError
from sparsetir.io import load_matrix

MATRIX = [[0, 1, 1], [1, 0, 0]]


def npz_bytes():
    written = io.BytesIO()
    scipy.sparse.save_npz(written, scipy.sparse.csr_array(MATRIX))
    return written.getvalue()


SAMPLES = {
    "a.mtx": b"%%MatrixMarket matrix coordinate real general\n2 3 3\n1 2 1\n1 3 1\n2 1 1",
    "a.smtx": b"2, 3, 3\n0 2 3\n1 2 0",
    "a.npz": npz_bytes(),
}
SAMPLES |= {f"{name}.gz": gzip.compress(content) for name, content in SAMPLES.items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_name_may_be_in_any_case_and_wrong_about_gzip(load, name):
    plain = name.removesuffix(".gz")
    for alias in (plain, f"{plain}.gz", name.upper()):
        assert load(SAMPLES[name], alias).toarray().tolist() == MATRIX


@pytest.mark.parametrize("name", ["a.mtx", "a.npz", "a.mtx.gz"])
def test_content_outranks_the_name(load, name):
    assert load(SAMPLES[name], "download.smtx").toarray().tolist() == MATRIX


def test_reads_a_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as stream:
            stream.write(SAMPLES["a.mtx.gz"])
        assert load_matrix(f"/dev/fd/{reader}").toarray().tolist() == MATRIX


@pytest.mark.parametrize("name", SAMPLES)
def test_every_truncation_is_refused(refusal, name):
    for length in range(len(SAMPLES[name])):
        assert "\n" not in refusal(SAMPLES[name][:length], name)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_byte_is_refused_or_harmless(load, name):
    rng = np.random.default_rng(0)
    has_checksum = name.endswith((".gz", ".npz"))
    for _ in range(300):
        damaged = bytearray(SAMPLES[name])
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        try:
            matrix = load(bytes(damaged), name)
        except InputError:
            continue
        matrix.check_format(full_check=True)
        if has_checksum:
            assert matrix.toarray().tolist() == MATRIX


def test_files_that_are_no_matrix(refusal):
    assert refusal(b"") == ": the file is empty"
    assert "unknown format" in refusal("hello", "a.txt")
    assert "line 1: unknown format" in refusal("<!DOCTYPE html>")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.mtx"))
    assert "tar archive" in refusal(packed.getvalue(), "a.tar.gz")


def test_paths_that_are_no_file(tmp_path):
    for path, cause in [
        (tmp_path / "gone.mtx", "gone.mtx: No such file"),
        (tmp_path, "Is a directory"),
        ("a\0.mtx", "null character"),
        (0, "not int"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_matrix(path)


def test_matrix_larger_than_memory_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 2**15)
    message = refusal("%%MatrixMarket matrix coordinate real general\n400000000 1 0\n")
    assert "needs 1.5 GiB; the limit is this machine's memory, 1.0 GiB" in message
