"""Block SDDMM on tensor cores, as for the scores of attention under a banded mask.

Here the sparse buffer is the output. The kernel computes whole blocks, and then each entry of the
CSR matrix takes its value from its block.
"""

import numpy as np
import scipy.sparse

import sparsetir as st
from sparsetir.formats import BSR
from sparsetir.schedule import wmma
from sparsetir.script import tir as T

FEAT = 64


@T.prim_func
def sddmm(
    x: T.handle,
    y: T.handle,
    out: T.handle,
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
    X = T.match_sparse_buffer(x, (I, F), "float16")
    Y = T.match_sparse_buffer(y, (C, F), "float16")
    Out = T.match_sparse_buffer(out, (I, J))
    with T.sp_iter([I, J, F], "SSR", "sddmm") as [i, j, f]:
        with T.init():
            Out[i, j] = 0.0
        Out[i, j] += T.cast(X[i, f], "float32") * T.cast(Y[j, f], "float32")


def copy_by_warp(sch, block, vector):
    """The 32 lanes share the block's last two loops, and each moves `vector` elements at once."""
    rows, columns = sch.get_loops(block)[-2:]
    run, inner = sch.split(columns, [None, vector])
    _, lane = sch.split(sch.fuse(rows, run), [None, 32])
    sch.bind(lane, "threadIdx.x")
    sch.vectorize(inner)


def for_tensor_cores(func):
    """A warp computes one block of 16 by 16, from 16 features at a time."""
    sch, cores = st.Schedule(func), wmma("m16n16k16", "float16")
    io, ii, jo, ji, f = sch.get_sp_iters("sddmm_bsr")
    sch.sparse_reorder("sddmm_bsr", [io, jo, ii, ji, f])
    sch.sparse_fuse("sddmm_bsr", [io, jo])
    sch, block = st.Schedule(st.lower_sparse_iter(sch.mod)), "sddmm_bsr0"
    tile, row, column, feature = sch.get_loops(block)
    step, feature = sch.split(feature, [None, cores.k])
    sch.reorder(step, row, column, feature)

    # Each operand goes from global memory, through shared memory, to a fragment.
    x_shared, y_shared = (sch.cache_read(block, name, "shared") for name in ("X", "Y"))
    out_shared = sch.cache_write(block, "Out_bsr", "shared")
    out = sch.cache_write(block, 0, "wmma.accumulator")
    x = sch.cache_read(block, "X_shared", "wmma.matrix_a")
    y = sch.cache_read(block, "Y_shared", "wmma.matrix_b")
    for copy in (out, out_shared):
        sch.reverse_compute_at(copy, tile)
    for copy in (x, x_shared, y, y_shared):
        sch.compute_at(copy, step)
    fill = sch.decompose_reduction(block, step)

    for copy, vector in [(x_shared, 8), (y_shared, 8), (out_shared, 4)]:
        copy_by_warp(sch, copy, vector)
    names = (cores.fill, cores.load_a, cores.load_b_transposed, cores.store)
    for part, name in zip((fill, x, y, out), names, strict=True):
        sch.tensorize(sch.get_loops(part)[-2], name)
    sch.tensorize(row, cores.mma_transposed)
    sch.bind(tile, "blockIdx.x")
    return sch.mod


def main(rows=500):
    rng = np.random.default_rng(0)
    mask = scipy.sparse.csr_array(abs(np.subtract.outer(np.arange(rows), np.arange(rows))) < 24)
    blocks = BSR.from_matrix(mask, 16)
    func = for_tensor_cores(blocks.decompose(sddmm, "Out"))
    kernel = blocks.bind(st.build(func, "cuda-sim"), "Out")

    x, y = rng.random((2, rows, FEAT)).astype("float16")
    out = np.full(mask.nnz, np.nan, "float32")
    profile = kernel.profile(X=x, Y=y, Out=out)
    scores = x.astype("float32") @ y.astype("float32").T
    np.testing.assert_allclose(out, scores[mask.nonzero()], rtol=1e-5)
    print(f"matches NumPy, with {profile.mma_operations} operations of tensor cores")


if __name__ == "__main__":
    main()
