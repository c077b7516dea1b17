"""Hybrid SpMM: rows are sorted into ELL buckets by length, and all buckets run in one launch.

Rows longer than the last bucket are cut up, so that no warp has much more to do than another.
"""

import numpy as np
import scipy.sparse

import sparsetir as st
from sparsetir.formats import Hyb
from sparsetir.script import tir as T

FEAT = 128
BUCKETS = (2, 8, 32)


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


def schedule_bucket(sch, width):
    """A warp takes rows with 32 slots in all, and each of its lanes 4 features."""
    block = f"spmm_hyb_0_{width}0"
    if width == BUCKETS[-1]:
        sch.annotate(block, "atomic", True)  # Only here can two warps share a row.
    _, row, entry, feature = sch.get_loops(block)
    group, warp, _ = sch.split(row, [None, 4, BUCKETS[-1] // width])
    lane, vector = sch.split(feature, [32, 4])
    sch.reorder(lane, entry, vector)
    store = sch.cache_write(block, "Y", "local")
    sch.reverse_compute_at(store, lane, preserve_unit_loops=True)
    sch.vectorize(vector)
    sch.decompose_reduction(block, entry)
    sch.vectorize(sch.get_loops(store)[-1])
    sch.bind(group, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")


def main(rows=2000):
    rng = np.random.default_rng(0)
    is_stored = rng.random((rows, rows)) < 1 / np.arange(1, rows + 1)[:, None]
    A = scipy.sparse.csr_array(is_stored * rng.random((rows, rows), "float32"))
    hyb = Hyb.from_matrix(A, buckets=BUCKETS)

    sch = st.Schedule(st.lower_sparse_iter(hyb.decompose(spmm, "A")))
    for width in BUCKETS:
        schedule_bucket(sch, width)
    func = sch.mod["main"].with_attr("horizontal_fuse", True)
    kernel = hyb.bind(st.build(func, "cuda-sim"), "A")

    x, y = rng.random((rows, FEAT), "float32"), np.full((rows, FEAT), np.nan, "float32")
    fill, product = kernel.profile(X=x, Y=y).launches
    np.testing.assert_allclose(y, A @ x, rtol=1e-4)
    print(f"matches SciPy; the busiest warp does {product.work.imbalance:.1f} times the mean work")


if __name__ == "__main__":
    main()
