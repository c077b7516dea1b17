"""Kernels over ragged axes."""

import numpy as np

from sparsetir.script import tir as T
from tests.kernels.case import Case, case, garbage
from tests.kernels.structures import offsets, values


def _lengths(rng, count, longest):
    lengths = rng.integers(0, longest + 1, count)
    lengths[[0, 1, -1]] = 0, longest, 0
    return lengths


@T.prim_func
def segments(a: T.handle, b: T.handle, indptr: T.handle, n: T.int32, nnz: T.int32) -> None:
    I = T.dense_fixed(n)
    J = T.dense_variable(I, (100, nnz), indptr, "int32")
    A = T.match_sparse_buffer(a, (I, J), "float32")
    B = T.match_sparse_buffer(b, (I,), "float32")
    with T.iter([I, J], "SR", "segment_sum") as [i, j]:
        with T.init():
            B[i] = 0.0
        B[i] = B[i] + A[i, j]


@case(segments)
def segment_sum(rng):
    lengths = _lengths(rng, 9, 40)
    mask = np.arange(40) < lengths[:, None]
    a = values(rng, 9, 40) * mask
    arrays = {"a": a[mask], "b": garbage(9), "indptr": offsets(lengths)}
    return {**arrays, "n": 9, "nnz": int(mask.sum())}, {"b": a.sum(axis=1)}


def _four_levels(fused):
    @T.prim_func
    def nested_segments(
        a: T.handle,
        b: T.handle,
        indptr_j: T.handle,
        indptr_k: T.handle,
        indptr_l: T.handle,
        n: T.int32,
        nnz_j: T.int32,
        nnz_k: T.int32,
        nnz_l: T.int32,
    ) -> None:
        I = T.dense_fixed(n)
        J = T.dense_variable(I, (4, nnz_j), indptr_j)
        K = T.dense_variable(J, (4, nnz_k), indptr_k)
        L = T.dense_variable(K, (4, nnz_l), indptr_l)
        A = T.match_sparse_buffer(a, (I, J, K, L))
        B = T.match_sparse_buffer(b, (I, J))
        with T.sp_iter(
            [T.fuse(I, J), T.fuse(K, L)] if fused else [I, J, K, L], "SSRR", "segment_sum"
        ) as [i, j, k, l]:
            with T.init():
                B[i, j] = 0.0
            B[i, j] += A[i, j, k, l]

    return nested_segments


def _four_level_sum(rng):
    arguments, stored = {"n": 6}, [np.ones(6, bool)]
    for level in "jkl":
        lengths = _lengths(rng, stored[-1].sum(), 4)
        mask = np.zeros((*stored[-1].shape, 4), bool)
        mask[stored[-1]] = np.arange(4) < lengths[:, None]
        stored.append(mask)
        arguments |= {f"indptr_{level}": offsets(lengths), f"nnz_{level}": int(lengths.sum())}
    a = values(rng, 6, 4, 4, 4) * stored[3]
    arguments |= {"a": a[stored[3]], "b": garbage(arguments["nnz_j"])}
    return arguments, {"b": a.sum(axis=(2, 3))[stored[1]]}


segment_sum_4_levels = Case(_four_levels(fused=False), _four_level_sum)
segment_sum_4_levels_fused = Case(_four_levels(fused=True), _four_level_sum)


@T.prim_func
def bmm(
    x: T.handle,
    y: T.handle,
    z: T.handle,
    indptr_i: T.handle,
    indptr_j: T.handle,
    indptr_k: T.handle,
    indptr_ij: T.handle,
    indptr_jk: T.handle,
    indptr_ik: T.handle,
    batch: T.int32,
    nnz_i: T.int32,
    nnz_j: T.int32,
    nnz_k: T.int32,
    nnz_ij: T.int32,
    nnz_jk: T.int32,
    nnz_ik: T.int32,
) -> None:
    B = T.dense_fixed(batch)
    I = T.dense_variable(B, (32768, nnz_i), indptr_i)
    J = T.dense_variable(B, (32768, nnz_j), indptr_j)
    K = T.dense_variable(B, (32768, nnz_k), indptr_k)
    IJ = T.dense_variable(B, (32768, nnz_ij), indptr_ij)
    JK = T.dense_variable(B, (32768, nnz_jk), indptr_jk)
    IK = T.dense_variable(B, (32768, nnz_ik), indptr_ik)
    X = T.match_sparse_buffer(x, (B, I, IJ))
    Y = T.match_sparse_buffer(y, (B, J, JK))
    Z = T.match_sparse_buffer(z, (B, I, IK))
    with T.sp_iter([B, I, J, K], "SSRS", "bmm") as [b, i, j, k]:
        with T.init():
            Z[b, i, k] = 0.0
        Z[b, i, k] += X[b, i, j] * Y[b, j, k]


def matmul_arguments(xs, ys):
    """The arguments of ``bmm`` for two lists of matrices."""
    i, j, k = np.array([(*x.shape, y.shape[1]) for x, y in zip(xs, ys, strict=True)]).T
    arguments = {"batch": len(xs), "z": garbage((i * k).sum())}
    for name, matrices in {"x": xs, "y": ys}.items():
        arguments[name] = np.concatenate(matrices, axis=None).astype("float32")
    for name, lengths in {"i": i, "j": j, "k": k, "ij": i * j, "jk": j * k, "ik": i * k}.items():
        arguments |= {f"indptr_{name}": offsets(lengths), f"nnz_{name}": int(lengths.sum())}
    return arguments


@case(bmm)
def ragged_matmul(rng):
    shapes = rng.integers(1, 6, (6, 3))
    shapes[[0, 2, 4], [0, 1, 2]] = 0
    xs = [values(rng, i, j) for i, j, _ in shapes]
    ys = [values(rng, j, k) for _, j, k in shapes]
    z = np.concatenate([x @ y for x, y in zip(xs, ys, strict=True)], axis=None)
    return matmul_arguments(xs, ys), {"z": z}
