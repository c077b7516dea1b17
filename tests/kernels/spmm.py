"""Products of a matrix of single entries with a dense one."""

import numpy as np

from sparsetir.script import tir as T
from tests.kernels.case import Case, case, garbage
from tests.kernels.structures import csr_arguments, pattern, values


@T.prim_func
def csrmm(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    feat: T.int32,
    nnz: T.int32,
) -> None:
    Row = T.dense_fixed(rows)
    Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), "int32")
    Col = T.dense_fixed(cols)
    Feat = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (Row, Nbr), "float32")
    X = T.match_sparse_buffer(x, (Col, Feat), "float32")
    Y = T.match_sparse_buffer(y, (Row, Feat), "float32")
    with T.sp_iter([Row, Nbr, Feat], "SRS", "spmm") as [i, j, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] += W[i, j] * X[j, f]


@T.prim_func
def dense_walk(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    feat: T.int32,
    nnz: T.int32,
) -> None:
    T.func_attr({"global_symbol": "main", "tir.noalias": True, "sparse_tir_level": 2})
    Row = T.dense_fixed(rows)
    Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), "int32")
    Col = T.dense_fixed(cols)
    Feat = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (Row, Nbr), "float32")
    X = T.match_sparse_buffer(x, (Col, Feat), "float32")
    Y = T.match_sparse_buffer(y, (Row, Feat), "float32")
    with T.iter([Row, Col, Feat], "SRS", "spmm") as [i, j, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] = Y[i, f] + W[i, j] * X[j, f]


def _csr_product(rng):
    mask = pattern(rng, 11, 9)
    a, x = values(rng, 11, 9) * mask, values(rng, 9, 7)
    arguments = {"w": a[mask], "x": x, "y": garbage((11, 7)), "feat": 7, **csr_arguments(mask)}
    return arguments, {"y": a @ x}


spmm_csr = Case(csrmm, _csr_product)
spmm_dense_iteration = Case(dense_walk, _csr_product)


@T.prim_func
def ellmm(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    feat: T.int32,
    width: T.int32,
):
    Row = T.dense_fixed(rows)
    Nbr = T.sparse_fixed(Row, (cols, width), indices)
    Col = T.dense_fixed(cols)
    Feat = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, [Row, Nbr])
    X = T.match_sparse_buffer(x, [Col, Feat])
    Y = T.match_sparse_buffer(y, [Row, Feat])
    with T.sp_iter((Row, Nbr, Feat), "SRS", "ellmm") as [i, j, f]:
        with T.init():
            Y[i, f] = 0
        Y[i, f] += W[i, j] * X[j, f]


@case(ellmm)
def spmm_ell(rng):
    mask = pattern(rng, 10, 8)
    a, x = values(rng, 10, 8) * mask, values(rng, 8, 5)
    width = int(mask.sum(axis=1).max())
    # Short rows are padded with column 0, which leaves them unsorted; nothing searches them.
    w, indices = np.zeros((10, width), "float32"), np.zeros((10, width), "int32")
    used = np.arange(width) < mask.sum(axis=1, keepdims=True)
    w[used], indices[used] = a[mask], np.nonzero(mask)[1]
    arrays = {"w": w, "x": x, "y": garbage((10, 5)), "indices": indices}
    return {**arrays, "rows": 10, "cols": 8, "feat": 5, "width": width}, {"y": a @ x}


@T.prim_func
def transposed(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    feat: T.int32,
    nnz: T.int32,
) -> None:
    Row = T.dense_fixed(rows)
    Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices))
    Col = T.dense_fixed(cols)
    Feat = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (Row, Nbr))
    X = T.match_sparse_buffer(x, (Row, Feat))
    Y = T.match_sparse_buffer(y, (Col, Feat))
    with T.sp_iter([Row, Nbr, Feat], "RSS", "transposed") as [i, j, f]:
        with T.init():
            Y[j, f] = 0.0
        Y[j, f] += W[i, j] * X[i, f]


@case(transposed)
def spmm_transposed(rng):
    mask = pattern(rng, 11, 9)
    a, x = values(rng, 11, 9) * mask, values(rng, 11, 6)
    arguments = {"w": a[mask], "x": x, "y": garbage((9, 6)), "feat": 6, **csr_arguments(mask)}
    return arguments, {"y": a.T @ x}
