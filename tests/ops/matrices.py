"""Matrices and formats that the tests of operators share.

Each new format, width, type, reducer or target is a build, so the tests keep to few of them.
"""

import numpy as np
import scipy.sparse

from sparsetir.formats import BSR, DBSR, SRBCRS, Hyb

BUCKETS = (2, 4)
# Blocks that divide neither side get the kernel with edge tests, whatever the matrix.
FORMATS = {
    "hyb": lambda A: Hyb.from_matrix(A, buckets=BUCKETS),
    "bsr": lambda A: BSR.from_matrix(A, 16),
    "dbsr": lambda A: DBSR.from_matrix(A, 16),
    "srbcrs": SRBCRS.from_matrix,
}


def csr(dense):
    return scipy.sparse.csr_array(np.asarray(dense, "float32"))


def integers(rng, *shape):
    """Their sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype("float32")


def random_dense(rng, rows=37, cols=45):
    """A matrix with empty rows at both ends, and one full row."""
    dense = integers(rng, rows, cols) * (rng.random((rows, cols)) < 0.15)
    dense[[0, 5, -1]], dense[3] = 0, 2
    return dense


def shuffled(rng, dense):
    """As COO, with the entries in no order and the first five stored twice."""
    rows, columns = (np.concatenate([ids, ids[:5]]) for ids in dense.nonzero())
    order = rng.permutation(rows.size)
    return scipy.sparse.coo_array(
        (dense[rows, columns][order], (rows[order], columns[order])), dense.shape
    )


def reduced(dense, x, reduce):
    result = np.zeros((len(dense), x.shape[1]))
    for i, row in enumerate(dense.astype("float64")):
        if row.any():
            result[i] = getattr(np, reduce)((row[:, None] * x.astype("float64"))[row != 0], axis=0)
    return result
