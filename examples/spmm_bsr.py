"""Block-sparse SpMM, as for pruned weights: one CSR program and one schedule, over BSR and DBSR.

DBSR lists only the block rows that are not empty. For blocks on tensor cores, the schedule of
spmm_srbcrs.py applies with the shape m16n16k16.
"""

import numpy as np
import scipy.sparse

import sparsetir as st
from sparsetir.formats import BSR, DBSR
from sparsetir.script import tir as T

FEAT = 128
BLOCK = 16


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


def for_cpu(func, name):
    """4 rows by 16 features of Y stay in registers, so each vector of X serves 4 rows."""
    sch = st.Schedule(func)
    *above, ii, jo, ji, f = sch.get_sp_iters(name)
    sch.sparse_reorder(name, [*above, jo, ii, ji, f])
    sch, block = st.Schedule(st.lower_sparse_iter(sch.mod)), f"{name}1"
    tile, row, column, feature = sch.get_loops(block)
    strip, vector = sch.split(feature, [None, 16])
    band, row = sch.split(row, [None, 4])
    sch.reorder(strip, band, tile, column, row, vector)
    store = sch.cache_write(block, "Y", "local")
    sch.reverse_compute_at(store, band)
    sch.unroll(row)
    sch.vectorize(vector)
    sch.decompose_reduction(block, tile)
    sch.vectorize(sch.get_loops(store)[-1])
    sch.parallel(sch.get_loops(f"{name}0")[-1])
    return sch.mod


def main(rows=2000):
    rng = np.random.default_rng(0)
    is_kept = rng.random((rows // BLOCK + 1,) * 2) < 0.3
    is_kept[1::2] = False
    mask = np.kron(is_kept, np.ones((BLOCK, BLOCK), bool))[:rows, :rows]
    A = scipy.sparse.csr_array(mask * rng.random((rows, rows), "float32"))
    x = rng.random((rows, FEAT), "float32")
    for kind in (BSR, DBSR):
        blocks = kind.from_matrix(A, BLOCK)
        kernel = st.build(for_cpu(blocks.decompose(spmm, "A"), f"spmm_{blocks.name}"))
        y = np.full((rows, FEAT), np.nan, "float32")
        blocks.bind(kernel, "A")(X=x, Y=y)
        np.testing.assert_allclose(y, A @ x, rtol=1e-4)
        print(f"{blocks}: matches SciPy")


if __name__ == "__main__":
    main()
