"""A full disk or a damaged cache costs time, and nothing else."""

import errno
import os
import resource
import shutil
import tempfile

import numpy as np
import pytest

import sparsetir as st
from sparsetir._toolchain import cache, scratch
from sparsetir.tune import _records
from tests.runtime.fakes import add_func


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_unstored", {})
    return tmp_path / "cache"


def check(kernel):
    y = np.ones(2, "f")
    kernel(np.float32([1, 2]), y)
    assert y.tolist() == [2, 3]


def files_in(root):
    return [path for path in root.rglob("*") if path.is_file()]


def truncate(root):
    for path in files_in(root):
        os.truncate(path, 3)


def files_to_folders(root):
    for path in files_in(root):
        path.unlink()
        (path / "inner").mkdir(parents=True)


def files_to_pipes(root):
    for path in files_in(root):
        path.unlink()
        os.mkfifo(path)


def forbid(root):
    for path in files_in(root):
        path.chmod(0)


def folders_to_files(pattern):
    def damage(root):
        for folder in list(root.parent.glob(pattern)):
            if folder.is_dir():
                shutil.rmtree(folder)
                folder.write_text("damage")

    return damage


DAMAGE = {
    **{f.__name__: f for f in (truncate, files_to_folders, files_to_pipes, forbid, shutil.rmtree)},
    **{pattern: folders_to_files(pattern) for pattern in ("cache/*/*", "cache/*", "cache")},
}


@pytest.mark.parametrize("name", DAMAGE)
def test_entries_and_records_are_made_again_and_kept(root, name):
    made, key, record = [], {"program": "p"}, _records.Record({"tile": 4}, 2.0, [])

    def entry():
        return cache.cached(["key"], ".bin", lambda path: made.append(path.write_bytes(b"content")))

    entry(), _records.store(key, record)
    DAMAGE[name](root)
    assert _records.find(key) in (None, record)
    _records.store(key, record)
    assert (entry(), entry(), _records.find(key)) == (b"content", b"content", record)
    assert len(made) <= 2 and bool(cache._unstored) == (name == "cache")


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_kernels_outlive_their_entries(target, monkeypatch, tmp_path):
    st.build(add_func(), target)
    # With copies of the largest entries, the simulator's engine need not be compiled again.
    engines = [path.parent for path in cache.cache_folder().glob("*/*.so") if is_engine(path)]
    monkeypatch.setenv("SPARSETIR_CACHE_DIR", str(tmp_path))
    for folder in engines:
        shutil.copytree(folder, cache.cache_folder() / folder.name)
    kernel = st.build(add_func(), target)
    for path in files_in(tmp_path):
        if not is_engine(path):
            os.truncate(path, 0)
    check(st.build(add_func(), target))
    truncate(tmp_path)
    check(kernel)


def is_engine(path):
    return b"sigaction" in path.read_bytes()


def test_the_cache_may_be_deleted_during_a_build(root):
    def produce(path):
        cache.cached(["inner"], ".bin", lambda inner: inner.write_bytes(b"part"))
        shutil.rmtree(root)
        path.write_bytes(b"whole")

    assert cache.cached(["outer"], ".bin", produce) == b"whole"


def test_a_build_needs_neither_the_cache_nor_the_temporary_folder(root, monkeypatch, tmp_path):
    root.write_text("no folder")
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    monkeypatch.setenv("TMPDIR", str(root))
    monkeypatch.setattr(scratch, "_places", lambda: [None, root, tmp_path / "last"])
    check(st.build(add_func()))
    assert not any((tmp_path / "last").iterdir())


def test_a_compiler_runs_again_elsewhere_only_if_it_lacked_room(root, monkeypatch):
    folders, allocate = [], os.posix_fallocate

    def compiler(folder):
        folders.append(folder)
        raise st.ToolchainError("g++ failed")

    with pytest.raises(st.ToolchainError, match=r"^g\+\+ failed"):
        scratch.in_scratch(compiler)
    assert len(folders) == 1

    def fills_up(file, start, nbytes):
        if len(folders) == 2 and nbytes > 2**20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(file, start, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", fills_up)
    assert scratch.in_scratch(lambda at: compiler(at) if len(folders) < 2 else at).parent == root


def test_with_no_room_anywhere_the_error_names_the_cause(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    func = add_func()
    with pytest.raises(st.ToolchainError, match=r"File too large.*TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            st.build(func)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
