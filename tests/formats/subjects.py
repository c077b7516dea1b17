"""The formats, matrices and kernels that the tests of formats share."""

import numpy as np
import scipy.sparse

from sparsetir import formats
from sparsetir.script import from_source
from tests.kernels import garbage

# The blocks divide no size that the tests use, so one build serves all their matrices.
TILED = {
    "bsr": lambda A: formats.BSR.from_matrix(A, (4, 5)),
    "dbsr": lambda A: formats.DBSR.from_matrix(A, (5, 4)),
    "srbcrs": lambda A: formats.SRBCRS.from_matrix(A, 4, 2),
}
EXACT = {
    "csr": formats.CSR.from_matrix,
    "coo": formats.COO.from_matrix,
    "dcsr": formats.DCSR.from_matrix,
    "ell": formats.ELL.from_matrix,
    "hyb": lambda A: formats.Hyb.from_matrix(A, 2, [4]),
    "hyb-whole": lambda A: formats.Hyb.from_matrix(A, 1, [2], cut=False),
    "csf": formats.CSF.from_matrix,
    "ell3d": lambda A: formats.ELL3D.from_matrix(A, [3, 2], [1, 4]),
}
FORMATS = EXACT | TILED

_KERNEL = """
@T.prim_func
def kernel({handles}, indptr: T.handle, indices: T.handle,
           rows: T.int32, cols: T.int32, feat: T.int32, nnz: T.int32):
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices), sorted=False)
    C = T.dense_fixed(cols)
    F = T.dense_fixed(feat)
"""


def kernel_of(body, **buffers):
    """A function over a CSR matrix ``(I, J)``. Each buffer is given by its axes, as ``X="CF"``."""
    handles = ", ".join(f"{name.lower()}: T.handle" for name in buffers)
    lines = [
        f"{name} = T.match_sparse_buffer({name.lower()}, [{', '.join(axes)}])"
        for name, axes in buffers.items()
    ]
    lines += body.strip("\n").splitlines()
    return from_source(_KERNEL.format(handles=handles) + "".join(f"    {x}\n" for x in lines))


def product_of(update, start="0.0", **more):
    body = f"""
with T.sp_iter([I, J, F], "SRS", "spmm") as [i, j, f]:
    with T.init():
        Y[i, f] = {start}
    {update}
"""
    return kernel_of(body, A="IJ", X="CF", Y="IF", **more)


SPMM = product_of("Y[i, f] += A[i, j] * X[j, f]")
SDDMM = kernel_of(
    """
with T.sp_iter([T.fuse(I, J), F], "SSR", "sddmm") as [i, j, f]:
    with T.init():
        A[i, j] = 0.0
    A[i, j] += X[i, f] * Y[j, f]
""",
    A="IJ",
    X="IF",
    Y="CF",
)


def csr(values, indices, indptr, columns):
    parts = (np.array(values, "float32"), np.array(indices, "int32"), np.array(indptr, "int32"))
    return scipy.sparse.csr_array(parts, (len(indptr) - 1, columns))


def numbers(rng, *shape):
    """Small integers, whose sums are exact in any order."""
    return rng.choice(np.array([-3, -2, -1, 1, 2, 3], "float32"), shape)


def matrix(rng, repeats=True, shape=(11, 7)):
    """Unsorted rows, with a long one, an empty one and an empty block row."""
    rows, columns = shape
    lengths = rng.integers(1, 4, rows)
    lengths[1], lengths[2], lengths[4:10] = columns + 3 * repeats, 0, 0
    indices = np.concatenate([rng.choice(columns, n, replace=repeats) for n in lengths])
    return csr(numbers(rng, lengths.sum()), indices, np.append(0, lengths.cumsum()), columns)


def rows_of(A):
    return np.repeat(np.arange(A.shape[0]), np.diff(A.indptr))


def multiplied(kernel, stored, x, **more):
    x = np.array(x, "float32")
    x = x[:, None] if x.ndim == 1 else x
    y = garbage((stored.shape[0], x.shape[1]))
    stored.bind(kernel, "A")(X=x, Y=y, **more)
    return y
