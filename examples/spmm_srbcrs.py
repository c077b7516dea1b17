"""SpMM on tensor cores, for a matrix with no block structure.

SR-BCRS packs the columns that 8 rows use into dense tiles of 8 by 16. The 16 rows of X that a tile
names are gathered into shared memory, where tensor cores can load them.
"""

import numpy as np
import scipy.sparse

import sparsetir as st
from sparsetir.formats import SRBCRS
from sparsetir.schedule import wmma
from sparsetir.script import tir as T

FEAT = 128


@T.prim_func
def spmm(
    a: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz: T.int32,
):
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
    C = T.dense_fixed(cols)
    F = T.dense_fixed(FEAT)
    A = T.match_sparse_buffer(a, (I, J), "float16")
    X = T.match_sparse_buffer(x, (C, F), "float16")
    Y = T.match_sparse_buffer(y, (I, F))
    with T.sp_iter([I, J, F], "SRS", "spmm") as [i, j, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] += T.cast(A[i, j], "float32") * T.cast(X[j, f], "float32")


def copy_by_warp(sch, block, vector):
    """The 32 lanes share the block's last two loops, and each moves `vector` elements at once."""
    rows, columns = sch.get_loops(block)[-2:]
    run, inner = sch.split(columns, [None, vector])
    _, lane = sch.split(sch.fuse(rows, run), [None, 32])
    sch.bind(lane, "threadIdx.x")
    sch.vectorize(inner)


def for_tensor_cores(func):
    """A warp computes 8 rows by 32 features of Y, one tile of A at a time."""
    sch, cores = st.Schedule(func), wmma("m8n32k16", "float16")
    io, ii, jo, ji, f = sch.get_sp_iters("spmm_srbcrs")
    sch.sparse_reorder("spmm_srbcrs", [io, jo, ii, ji, f])
    sch, block = st.Schedule(st.lower_sparse_iter(sch.mod)), "spmm_srbcrs1"
    (window,), (tile, row, column, feature) = sch.get_loops("spmm_srbcrs0"), sch.get_loops(block)
    strip, feature = sch.split(feature, [None, cores.n])
    sch.reorder(strip, tile, row, feature, column)

    # Each operand goes from global memory, through shared memory, to a fragment.
    a_shared, x_shared = (sch.cache_read(block, name, "shared") for name in ("A_srbcrs", "X"))
    # Now the block touches only caches, so this copy takes over the test for the last row.
    y_shared = sch.cache_write(block, "Y", "shared")
    y = sch.cache_write(block, 0, "wmma.accumulator")
    a = sch.cache_read(block, "A_srbcrs_shared", "wmma.matrix_a")
    x = sch.cache_read(block, "X_shared", "wmma.matrix_b")
    for copy in (y, y_shared):
        sch.reverse_compute_at(copy, strip)
    for copy in (a, a_shared, x, x_shared):
        sch.compute_at(copy, tile)
    fill = sch.decompose_reduction(block, tile)

    for copy, vector in [(a_shared, 8), (x_shared, 8), (y_shared, 4)]:
        copy_by_warp(sch, copy, vector)
    for step, name in [(fill, cores.fill), (a, cores.load_a), (x, cores.load_b), (y, cores.store)]:
        sch.tensorize(sch.get_loops(step)[-2], name)
    sch.tensorize(row, cores.mma)
    sch.bind(window, "blockIdx.x")
    sch.bind(strip, "blockIdx.y")
    return sch.mod


def main(rows=500):
    rng = np.random.default_rng(0)
    A = scipy.sparse.random(rows, rows, 0.1, "csr", "float32", rng)
    tiles = SRBCRS.from_matrix(A, t=8, g=16)
    kernel = tiles.bind(st.build(for_tensor_cores(tiles.decompose(spmm, "A")), "cuda-sim"), "A")

    x, y = rng.random((rows, FEAT)).astype("float16"), np.full((rows, FEAT), np.nan, "float32")
    profile = kernel.profile(X=x, Y=y)
    np.testing.assert_allclose(y, A @ x.astype("float32"), rtol=2e-3, atol=1e-4)
    print(f"matches SciPy, with {profile.mma_operations} operations of tensor cores")


if __name__ == "__main__":
    main()
