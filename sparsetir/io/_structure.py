"""Checks index arrays, which SciPy's native code trusts, and builds CSR from them."""

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault


def first_true(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def check_indptr(indptr: np.ndarray, groups: int, entries: int, line: int | None = None) -> None:
    if len(indptr) != groups + 1:
        raise FileFault(f"indptr has {len(indptr)} items; expected {groups + 1}", line)
    if indptr[0] != 0:
        raise FileFault(f"indptr starts at {indptr[0]}; expected 0", line)
    if (at := first_true(indptr[1:] < indptr[:-1])) is not None:
        raise FileFault(
            f"indptr falls from {indptr[at]} to {indptr[at + 1]} at position {at + 1}", line
        )
    if indptr[-1] != entries:
        raise FileFault(f"indptr ends at {indptr[-1]}, but there are {entries} entries", line)


def check_indices(name: str, indices: np.ndarray, extent: int, line: int | None = None) -> None:
    if (at := first_true((indices < 0) | (indices >= extent))) is not None:
        raise FileFault(f"{name}[{at}] is {indices[at]}, outside [0, {extent})", line)


def csr_from_coordinates(
    values: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """Sorts checked coordinates and sums the repeated ones."""
    # Dimensions are limited to less than 2^31, and SciPy widens indptr when it has to.
    coordinates = (rows.astype(np.int32), cols.astype(np.int32))
    matrix = scipy.sparse.csr_array((values, coordinates), shape=shape)
    if values.dtype.kind in "iu" and matrix.nnz < len(values):
        sums = scipy.sparse.csr_array((values.astype(np.float64), coordinates), shape=shape)
        # Wrapping around changes a sum by the type's whole range; rounding by far less.
        if np.any(np.abs(sums.data - matrix.data) > np.iinfo(values.dtype).max):
            raise FileFault(f"the sum of a repeated entry does not fit in {values.dtype}")
    return matrix
