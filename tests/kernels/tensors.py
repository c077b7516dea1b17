"""Sums over a 3-D tensor in CSF."""

from sparsetir.script import tir as T
from tests.kernels.case import case, garbage
from tests.kernels.structures import csf_arguments, pattern, values

SHAPE = M, N, P = 5, 7, 6


def _tensor(rng):
    mask = pattern(rng, *SHAPE)
    mask[2] = False
    mask[3, 1] = rng.random(P) < 0.5
    return mask, values(rng, *SHAPE) * mask


@T.prim_func
def sums(
    a: T.handle,
    slices: T.handle,
    fibres: T.handle,
    indptr_j: T.handle,
    indices_j: T.handle,
    indptr_k: T.handle,
    indices_k: T.handle,
    nnz_j: T.int32,
    nnz_k: T.int32,
) -> None:
    I = T.dense_fixed(M)
    J = T.sparse_variable(I, (N, nnz_j), (indptr_j, indices_j))
    K = T.sparse_variable(J, (P, nnz_k), (indptr_k, indices_k))
    A = T.match_sparse_buffer(a, (I, J, K))
    Slices = T.match_sparse_buffer(slices, (I,))
    Fibres = T.match_sparse_buffer(fibres, (I, J))
    with T.sp_iter([I, J, K], "SRR", "slice_sum") as [i, j, k]:
        with T.init():
            Slices[i] = 0.0
        Slices[i] += A[i, j, k]
    with T.sp_iter([I, J, K], "SSR", "fibre_sum") as [i, j, k]:
        with T.init():
            Fibres[i, j] = 0.0
        Fibres[i, j] += A[i, j, k]


@case(sums)
def csf_sums(rng):
    mask, a = _tensor(rng)
    stored = mask.any(axis=2)
    arguments = {"a": a[mask], "slices": garbage(M), "fibres": garbage(stored.sum())}
    expected = {"slices": a.sum(axis=(1, 2)), "fibres": a.sum(axis=2)[stored]}
    return arguments | csf_arguments(mask), expected


@T.prim_func
def masked_sum(
    a: T.handle,
    out: T.handle,
    indptr_j: T.handle,
    indices_j: T.handle,
    indptr_k: T.handle,
    indices_k: T.handle,
    walk_indptr_j: T.handle,
    walk_indices_j: T.handle,
    walk_indptr_k: T.handle,
    walk_indices_k: T.handle,
    nnz_j: T.int32,
    nnz_k: T.int32,
    walk_nnz_j: T.int32,
    walk_nnz_k: T.int32,
) -> None:
    I = T.dense_fixed(M)
    J = T.sparse_variable(I, (N, nnz_j), (indptr_j, indices_j))
    K = T.sparse_variable(J, (P, nnz_k), (indptr_k, indices_k))
    WalkJ = T.sparse_variable(I, (N, walk_nnz_j), (walk_indptr_j, walk_indices_j))
    WalkK = T.sparse_variable(WalkJ, (P, walk_nnz_k), (walk_indptr_k, walk_indices_k))
    A = T.match_sparse_buffer(a, (I, J, K))
    Out = T.match_sparse_buffer(out, (I,))
    with T.iter([I, WalkJ, WalkK], "SRR", "masked_sum") as [i, j, k]:
        with T.init():
            Out[i] = 0.0
        Out[i] = Out[i] + A[i, j, k]


@case(masked_sum)
def csf_sum_over_another_pattern(rng):
    mask, a = _tensor(rng)
    walked = rng.random(SHAPE) < 0.5
    walked[0] = walked[:, 2] = False
    arguments = {"a": a[mask], "out": garbage(M), **csf_arguments(mask)}
    arguments |= {f"walk_{name}": value for name, value in csf_arguments(walked).items()}
    return arguments, {"out": (a * walked).sum(axis=(1, 2))}
