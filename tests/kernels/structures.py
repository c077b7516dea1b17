"""Random values and patterns, and the index arrays of a pattern."""

import numpy as np


def values(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def pattern(rng, *shape, density=0.4):
    """A boolean array whose first, middle and last rows are empty, and its second column too."""
    mask = rng.random(shape) < density
    mask[..., 1, -1] = True
    mask[..., [0, shape[-2] // 2, -1], :] = False
    mask[..., 1] = False
    return mask


def offsets(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype("int32")


def csr(mask):
    """The indptr and the indices of a matrix."""
    return offsets(mask.sum(axis=1)), np.nonzero(mask)[1].astype("int32")


def csr_arguments(mask):
    indptr, indices = csr(mask)
    rows, cols = mask.shape
    return {"indptr": indptr, "indices": indices, "rows": rows, "cols": cols, "nnz": len(indices)}


def csf_arguments(mask):
    """The two compressed levels of a 3-D pattern."""
    fibres = mask.any(axis=2)
    (indptr_j, indices_j), (indptr_k, indices_k) = csr(fibres), csr(mask[fibres])
    return {
        "indptr_j": indptr_j,
        "indices_j": indices_j,
        "indptr_k": indptr_k,
        "indices_k": indices_k,
        "nnz_j": len(indices_j),
        "nnz_k": len(indices_k),
    }


def tiles(dense, height, width):
    """A matrix as ``[tile row, tile column, height, width]``."""
    rows, cols = dense.shape
    return dense.reshape(rows // height, height, cols // width, width).swapaxes(1, 2)
