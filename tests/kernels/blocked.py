"""Products of a matrix of dense tiles with a dense one."""

import numpy as np

from sparsetir.script import tir as T
from tests.kernels.case import case, garbage
from tests.kernels.structures import csr, csr_arguments, offsets, pattern, tiles, values


def _block_matrix(rng, rows, cols, size):
    mask = pattern(rng, rows, cols)
    dense = values(rng, rows * size, cols * size) * mask.repeat(size, 0).repeat(size, 1)
    return mask, dense, tiles(dense, size, size)[mask]


@T.prim_func
def bsrmm(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz: T.int32,
    size: T.int32,
    feat: T.int32,
) -> None:
    T.func_attr({"global_symbol": "main", "tir.noalias": True, "sparse_tir_level": 2})
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices), "int32")
    J_dense = T.dense_fixed(cols)
    BI = T.dense_fixed(size)
    BJ = T.dense_fixed(size)
    F = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (I, J, BI, BJ), "float32")
    X = T.match_sparse_buffer(x, (J_dense, BJ, F), "float32")
    Y = T.match_sparse_buffer(y, (I, BI, F), "float32")
    with T.iter([I, BI, BJ, F, J], "SSRSR", "bsrmm") as [i, bi, bj, f, j]:
        T.iter_attr({"origin": "blocks"})
        with T.init():
            Y[i, bi, f] = 0.0
        Y[i, bi, f] = Y[i, bi, f] + W[i, j, bi, bj] * X[j, bj, f]


@case(bsrmm)
def spmm_bsr(rng):
    mask, a, w = _block_matrix(rng, 7, 5, 3)
    x = values(rng, 15, 4)
    arrays = {"w": w, "x": x.reshape(5, 3, 4), "y": garbage((7, 3, 4))}
    return {**arrays, "size": 3, "feat": 4, **csr_arguments(mask)}, {"y": (a @ x).reshape(7, 3, 4)}


@T.prim_func
def dbsrmm(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr_i: T.handle,
    indices_i: T.handle,
    indptr_j: T.handle,
    indices_j: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz_i: T.int32,
    nnz_j: T.int32,
    feat: T.int32,
) -> None:
    O = T.dense_fixed(1)
    I = T.sparse_variable(O, (rows, nnz_i), (indptr_i, indices_i))
    J = T.sparse_variable(I, (cols, nnz_j), (indptr_j, indices_j))
    I_dense = T.dense_fixed(rows)
    J_dense = T.dense_fixed(cols)
    BI = T.dense_fixed(2)
    BJ = T.dense_fixed(2)
    F = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (O, I, J, BI, BJ))
    X = T.match_sparse_buffer(x, (J_dense, BJ, F))
    Y = T.match_sparse_buffer(y, (I_dense, BI, F))
    with T.sp_iter([O, I, J, BI, BJ, F], "SSRSRS", "dbsrmm") as [o, i, j, bi, bj, f]:
        with T.init():
            Y[i, bi, f] = 0.0
        Y[i, bi, f] += W[o, i, j, bi, bj] * X[j, bj, f]


@case(dbsrmm)
def spmm_dcsr_of_blocks(rng):
    mask, a, w = _block_matrix(rng, 8, 6, 2)
    x, stored = values(rng, 12, 5), mask.any(axis=1)
    (indptr_i, indices_i), (indptr_j, indices_j) = csr(stored[None]), csr(mask[stored])
    arguments = {
        **{"w": w, "x": x.reshape(6, 2, 5), "y": garbage((8, 2, 5))},
        **{"indptr_i": indptr_i, "indices_i": indices_i, "nnz_i": len(indices_i)},
        **{"indptr_j": indptr_j, "indices_j": indices_j, "nnz_j": len(indices_j)},
        **{"rows": 8, "cols": 6, "feat": 5},
    }
    return arguments, {"y": (a @ x).reshape(8, 2, 5)}


WINDOW, GROUP = 4, 2


@T.prim_func
def srbcrsmm(
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    windows: T.int32,
    cols: T.int32,
    groups: T.int32,
    feat: T.int32,
) -> None:
    IO = T.dense_fixed(windows)
    JO = T.dense_variable(IO, ((cols + GROUP - 1) // GROUP, groups), indptr)
    II = T.dense_fixed(WINDOW)
    JI = T.sparse_fixed(JO, (cols, GROUP), indices)
    J = T.dense_fixed(cols)
    F = T.dense_fixed(feat)
    W = T.match_sparse_buffer(w, (IO, JO, II, JI))
    X = T.match_sparse_buffer(x, (J, F))
    Y = T.match_sparse_buffer(y, (IO, II, F))
    with T.sp_iter([IO, JO, II, JI, F], "SRSRS", "tiled-spmm") as [io, jo, ii, j, f]:
        with T.init():
            Y[io, ii, f] = 0.0
        Y[io, ii, f] += W[io, jo, ii, j] * X[j, f]


@case(srbcrsmm)
def spmm_srbcrs(rng):
    mask = pattern(rng, 4 * WINDOW, 9, density=0.2)
    mask[2 * WINDOW : 3 * WINDOW] = False
    a, x = values(rng, *mask.shape) * mask, values(rng, 9, 3)
    counts, indices, w = [], [], []
    for window in a.reshape(4, WINDOW, 9):
        used = np.flatnonzero(window.any(axis=0))
        padding = -len(used) % GROUP
        counts.append((len(used) + padding) // GROUP)
        indices.append(np.pad(used, (0, padding)).reshape(-1, GROUP))
        w.append(tiles(np.pad(window[:, used], ((0, 0), (0, padding))), WINDOW, GROUP)[0])
    arguments = {
        **{"w": np.concatenate(w), "x": x, "y": garbage((4, WINDOW, 3))},
        **{"indptr": offsets(counts), "indices": np.concatenate(indices).astype("int32")},
        **{"windows": 4, "cols": 9, "groups": sum(counts), "feat": 3},
    }
    return arguments, {"y": (a @ x).reshape(4, WINDOW, 3)}
