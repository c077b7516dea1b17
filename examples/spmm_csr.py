"""SpMM over CSR: one program, a schedule for the CPU and one for the GPU.

The CUDA kernel runs in the simulator, so no GPU is needed.
"""

import numpy as np
import scipy.sparse

import sparsetir as st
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
    A = T.match_sparse_buffer(a, (I, J))
    X = T.match_sparse_buffer(x, (C, F))
    Y = T.match_sparse_buffer(y, (I, F))
    with T.sp_iter([I, J, F], "SRS", "spmm") as [i, j, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] += A[i, j] * X[j, f]


def lowered():
    """The block spmm0 is one row. The block spmm1, inside it, is one entry and one feature."""
    sch = st.Schedule(st.lower_sparse_iter(spmm))
    return sch, *sch.get_loops("spmm0"), *sch.get_loops("spmm1")


def sum_in_registers(sch, owner, entry, vector):
    """Each step of the loop `owner` sums a vector over the row's entries, and stores it once."""
    store = sch.cache_write("spmm0", "Y", "local")
    sch.reverse_compute_at(store, owner, preserve_unit_loops=True)
    sch.vectorize(vector)
    sch.decompose_reduction("spmm1", entry)
    sch.vectorize(sch.get_loops(store)[-1])


def for_cpu():
    """Threads share out the rows, and take 64 features at a time."""
    sch, row, entry, feature = lowered()
    tile, vector = sch.split(feature, [None, 64])
    sch.reorder(tile, entry, vector)
    sch.lift_loop(tile)
    sum_in_registers(sch, tile, entry, vector)
    sch.parallel(row)
    return sch.mod


def for_gpu():
    """A warp takes a row, and each of its lanes 4 features."""
    sch, row, entry, feature = lowered()
    block, warp = sch.split(row, [None, 4])
    lane, vector = sch.split(feature, [32, 4])
    sch.reorder(lane, entry, vector)
    sch.lift_loop(lane)
    sum_in_registers(sch, lane, entry, vector)
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    return sch.mod


def main(rows=2000):
    rng = np.random.default_rng(0)
    A = scipy.sparse.random(rows, rows, 8 / rows, "csr", "float32", rng)
    x = rng.random((rows, FEAT), "float32")
    for target, scheduled in [("cpu", for_cpu()), ("cuda-sim", for_gpu())]:
        y = np.full((rows, FEAT), np.nan, "float32")
        st.build(scheduled, target)(A=A, X=x, Y=y)
        np.testing.assert_allclose(y, A @ x, rtol=1e-5)
        print(f"{target}: matches SciPy")


if __name__ == "__main__":
    main()
