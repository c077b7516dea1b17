"""SDDMM, row softmax, and attention made of them."""

import numpy as np

from sparsetir.script import tir as T
from tests.kernels.case import Case, case, garbage
from tests.kernels.structures import csr_arguments, pattern, values


def _sddmm(fused):
    @T.prim_func
    def sampled_product(
        x: T.handle,
        y: T.handle,
        out: T.handle,
        indptr: T.handle,
        indices: T.handle,
        rows: T.int32,
        cols: T.int32,
        feat: T.int32,
        nnz: T.int32,
    ) -> None:
        I = T.dense_fixed(rows)
        J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
        Col = T.dense_fixed(cols)
        F = T.dense_fixed(feat)
        X = T.match_sparse_buffer(x, (I, F))
        Y = T.match_sparse_buffer(y, (Col, F))
        Out = T.match_sparse_buffer(out, (I, J))
        with T.sp_iter([T.fuse(I, J), F] if fused else [I, J, F], "SSR", "sddmm") as [i, j, f]:
            with T.init():
                Out[i, j] = 0.0
            Out[i, j] += X[i, f] * Y[j, f]

    return sampled_product


def _sampled(rng):
    mask, x, y = pattern(rng, 10, 12), values(rng, 10, 33), values(rng, 12, 33)
    arguments = {"x": x, "y": y, "out": garbage(mask.sum()), "feat": 33, **csr_arguments(mask)}
    return arguments, {"out": (x @ y.T)[mask]}


sddmm = Case(_sddmm(fused=False), _sampled)
sddmm_fused = Case(_sddmm(fused=True), _sampled)


def _masked_softmax(scores, mask):
    scores = np.where(mask, scores.astype("float64"), -1e30)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) * mask


@T.prim_func
def softmax(
    a: T.handle,
    out: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz: T.int32,
) -> None:
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices), "int32")
    A = T.match_sparse_buffer(a, (I, J), "float32")
    Out = T.match_sparse_buffer(out, (I, J), "float32")
    Peak = T.alloc_sparse_buffer((I,), "float32")
    Total = T.alloc_sparse_buffer((I,), "float32")
    with T.iter([I], "S", "softmax") as [i]:
        with T.iter([J], "R", "peak") as [j]:
            with T.init():
                Peak[i] = T.min_value("float32")
            Peak[i] = T.max(Peak[i], A[i, j])
        with T.iter([J], "R", "total") as [j]:
            with T.init():
                Total[i] = 0.0
            Total[i] = Total[i] + T.exp(A[i, j] - Peak[i], dtype="float32")
        with T.iter([J], "S", "divide") as [j]:
            Out[i, j] = T.exp(A[i, j] - Peak[i], dtype="float32") / Total[i]


@case(softmax)
def row_softmax(rng):
    mask = pattern(rng, 10, 12)
    a = values(rng, 10, 12) + 200 * values(rng, 10, 1)
    arguments = {"a": a[mask], "out": garbage(mask.sum()), **csr_arguments(mask)}
    return arguments, {"out": _masked_softmax(a, mask)[mask]}


@T.prim_func
def attend(
    q: T.handle,
    k: T.handle,
    v: T.handle,
    out: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    feat: T.int32,
    nnz: T.int32,
    scale: T.float32,
) -> None:
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
    Col = T.dense_fixed(cols)
    F = T.dense_fixed(feat)
    Q = T.match_sparse_buffer(q, (I, F))
    K = T.match_sparse_buffer(k, (Col, F))
    V = T.match_sparse_buffer(v, (Col, F))
    Out = T.match_sparse_buffer(out, (I, F))
    Score = T.alloc_sparse_buffer((I, J))
    Weight = T.alloc_sparse_buffer((I, J))
    Peak = T.alloc_sparse_buffer((I,))
    Total = T.alloc_sparse_buffer((I,))
    with T.sp_iter([T.fuse(I, J), F], "SSR", "score") as [i, j, f]:
        with T.init():
            Score[i, j] = 0.0
        Score[i, j] += Q[i, f] * K[j, f] * scale
    with T.sp_iter([I, J], "SR", "peak") as [i, j]:
        with T.init():
            Peak[i] = T.min_value("float32")
        Peak[i] = T.max(Peak[i], Score[i, j])
    with T.sp_iter([I, J], "SS", "weight") as [i, j]:
        Weight[i, j] = T.exp(Score[i, j] - Peak[i])
    with T.sp_iter([I, J], "SR", "total") as [i, j]:
        with T.init():
            Total[i] = 0.0
        Total[i] += Weight[i, j]
    with T.sp_iter([I, J, F], "SRS", "mix") as [i, j, f]:
        with T.init():
            Out[i, f] = 0.0
        Out[i, f] += Weight[i, j] / Total[i] * V[j, f]


@case(attend)
def sddmm_softmax_spmm(rng):
    mask = pattern(rng, 9, 11)
    q, k, v = values(rng, 9, 6), values(rng, 11, 6), values(rng, 11, 6)
    arguments = {"q": q, "k": k, "v": v, "out": garbage((9, 6)), "feat": 6, "scale": 0.5}
    return arguments | csr_arguments(mask), {"out": _masked_softmax(q @ k.T * 0.5, mask) @ v}
