"""Checks index arrays, which SciPy's native code trusts, and builds CSR from them."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from sparsetir.io._fault import FileFault


def first_true(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def check_count(found: int, declared: int, line_of: Callable[[int], int]) -> None:
    if found > declared:
        cause = f"more entries follow the {declared:,} that the header declares"
        raise FileFault(cause, line_of(declared))
    if found < declared:
        cause = f"the header declares {declared:,} entries, but it ends after {found:,}"
        raise FileFault(f"the file is cut short: {cause}", line_of(found - 1))


def check_indptr(indptr: np.ndarray, groups: int, entries: int, line: int | None = None) -> None:
    if len(indptr) != groups + 1:
        raise FileFault(f"indptr has {len(indptr)} items; expected {groups + 1}", line)
    if indptr[0] != 0:
        raise FileFault(f"indptr starts at {indptr[0]}; expected 0", line)
    if (at := first_true(indptr[1:] < indptr[:-1])) is not None:
        cause = f"indptr falls from {indptr[at]} to {indptr[at + 1]} at position {at + 1}"
        raise FileFault(cause, line)
    if indptr[-1] != entries:
        raise FileFault(f"indptr ends at {indptr[-1]}, but there are {entries} entries", line)


def check_indices(name: str, indices: np.ndarray, extent: int, line: int | None = None) -> None:
    if (at := first_true((indices < 0) | (indices >= extent))) is not None:
        raise FileFault(f"{name}[{at}] is {indices[at]}, outside [0, {extent})", line)


def csr_from_coordinates(
    values: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int], mirror: int = 0
) -> scipy.sparse.csr_array:
    """Sorts checked coordinates and sums repeats. `mirror` is the factor across the diagonal."""
    if mirror:
        off = rows != cols
        values = np.concatenate([values, mirror * values[off]])
        rows, cols = np.concatenate([rows, cols[off]]), np.concatenate([cols, rows[off]])
    # Dimensions are limited to less than 2^31, and SciPy widens indptr when it has to.
    coordinates = (rows.astype(np.int32), cols.astype(np.int32))
    matrix = scipy.sparse.csr_array((values, coordinates), shape=shape)
    if values.dtype.kind in "iu" and matrix.nnz < len(values):
        sums = scipy.sparse.csr_array((values.astype(np.float64), coordinates), shape=shape)
        # Wrapping around changes a sum by the type's whole range; rounding by far less.
        if np.any(np.abs(sums.data - matrix.data) > np.iinfo(values.dtype).max):
            raise FileFault(f"the sum of a repeated entry does not fit in {values.dtype}")
    return matrix
