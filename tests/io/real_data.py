"""Public data, kept out of the repository: `SPARSETIR_DATA=DIR pytest tests/io/real_data.py`."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from sparsetir import InputError
from sparsetir.io import load_matrix


def real_files(pattern):
    paths = sorted(Path(os.environ["SPARSETIR_DATA"]).glob(pattern))
    assert paths
    return paths


def test_real_matrix_market_files_match_scipy():
    for path in real_files("mtx/*.mtx"):
        if scipy.io.mminfo(path)[4] == "complex":
            with pytest.raises(InputError, match="complex"):
                load_matrix(path)
        else:
            expected = scipy.io.mmread(path).toarray()
            np.testing.assert_array_equal(load_matrix(path).toarray(), expected)


def test_real_graphs_match_scipy():
    for path in real_files("graphs/*.npz"):
        if not path.stem.endswith("_nodes"):
            assert (load_matrix(path) != scipy.sparse.load_npz(path)).nnz == 0


def test_real_pruned_weights():
    [path] = real_files("dlmc/transformer_ffn_mag90.smtx")
    matrix = load_matrix(path)
    assert (matrix.shape, matrix.nnz, np.diff(matrix.indptr).max()) == ((2048, 512), 104857, 312)
