import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

DENSE = np.array([[0, 2.5, 0], [4, 0, -1]])
SPARSE = scipy.sparse.csc_array(DENSE)


def mat(variables, **options):
    written = io.BytesIO()
    scipy.io.savemat(written, variables, **options)
    return written.getvalue()


FILES = {
    "plain": mat({"S": SPARSE}),
    "compressed": mat({"S": SPARSE}, do_compression=True),
    "gzipped": gzip.compress(mat({"S": SPARSE})),
    "version 4": mat({"S": SPARSE}, format="4"),
    "dense": mat({"D": DENSE, "note": "text"}),
    "beside labels": mat({"S": SPARSE, "labels": [1, 2]}),
    "benchmark": mat({"group": SPARSE.T, "network": SPARSE}),
    "suitesparse": mat({"Problem": {"name": "a", "A": SPARSE, "Zeros": SPARSE.T, "id": 7}}),
}


@pytest.mark.parametrize("name", FILES)
def test_finds_the_matrix(load, name):
    matrix = load(FILES[name], "a.mat")
    assert isinstance(matrix, scipy.sparse.csr_array)
    np.testing.assert_array_equal(matrix.toarray(), DENSE)


def test_variable_picks_one_of_several(load, refusal):
    content = mat({"K": SPARSE.T, "M": SPARSE})
    assert "'K, M'; name one as variable=" in refusal(content, "a.mat")
    assert "'K, M'" in refusal(content, "a.mat", variable="A")
    np.testing.assert_array_equal(load(content, "a.mat", variable="M").toarray(), DENSE)


def test_refusal_gives_the_cause(refusal):
    assert "cut short" in refusal(FILES["compressed"][:-9], "a.mat")
    assert "complex" in refusal(mat({"S": SPARSE * 1j}), "a.mat")
    assert "-v7" in refusal(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "a.mat")
    tag = np.int32([9, 24]).tobytes()
    assert "the type 99" in refusal(FILES["plain"].replace(tag, b"c" + tag[1:]), "a.mat")
    rows = np.int32([1, 0, 1]).tobytes()
    damaged = FILES["plain"].replace(rows, np.int32([1, 0, 9]).tobytes())
    assert "outside [0, 2)" in refusal(damaged, "a.mat")
