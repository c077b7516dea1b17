"""Aggregation over two hops, and over edges of several types."""

import numpy as np

from sparsetir.script import tir as T
from tests.kernels.case import case, garbage
from tests.kernels.structures import csf_arguments, csr, csr_arguments, pattern, values


@T.prim_func
def hops(
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    far_indptr: T.handle,
    far_indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    far_cols: T.int32,
    nnz: T.int32,
    far_nnz: T.int32,
    feat: T.int32,
) -> None:
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
    Middle = T.dense_fixed(cols)
    K = T.sparse_variable(Middle, (far_cols, far_nnz), (far_indptr, far_indices))
    Far = T.dense_fixed(far_cols)
    F = T.dense_fixed(feat)
    X = T.match_sparse_buffer(x, (Far, F))
    Y = T.match_sparse_buffer(y, (I, F))
    with T.sp_iter([I, J, T.attach(K, J), F], "SRRS", "two_hop") as [i, j, k, f]:
        with T.init():
            Y[i, f] = 0.0
        Y[i, f] += X[k, f]


def hop_arguments(near, far, x):
    """The arguments of ``hops`` for two patterns."""
    indptr, indices = csr(far)
    return {
        **{"x": x, "y": garbage((len(near), x.shape[1])), "feat": x.shape[1]},
        **{"far_indptr": indptr, "far_indices": indices},
        **{"far_cols": far.shape[1], "far_nnz": len(indices)},
        **csr_arguments(near),
    }


@case(hops)
def two_hop(rng):
    near, far, x = pattern(rng, 8, 9), pattern(rng, 9, 7), values(rng, 7, 4)
    return hop_arguments(near, far, x), {"y": near @ (far @ x)}


@T.prim_func
def typed_edges(
    etype: T.handle,
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr: T.handle,
    indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz: T.int32,
    relations: T.int32,
    c_in: T.int32,
    c_out: T.int32,
) -> None:
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices), "int32")
    Col = T.dense_fixed(cols)
    R = T.dense_fixed(relations)
    In = T.dense_fixed(c_in)
    Out = T.dense_fixed(c_out)
    Type = T.match_sparse_buffer(etype, (I, J), "int32")
    W = T.match_sparse_buffer(w, (R, Out, In), "float32")
    X = T.match_sparse_buffer(x, (Col, In), "float32")
    Y = T.match_sparse_buffer(y, (I, Out), "float32")
    with T.iter([I, Out, J, In], "SSRR", "rgcn-forward") as [i, fo, j, fi]:
        with T.init():
            Y[i, fo] = 0.0
        Y[i, fo] = Y[i, fo] + W[Type[i, j], fo, fi] * X[j, fi]


@case(typed_edges)
def rgcn_edge_types(rng):
    mask, types = pattern(rng, 9, 8), rng.integers(0, 3, (9, 8), "int32")
    w, x = values(rng, 3, 5, 4), values(rng, 8, 4)
    arguments = {"etype": types[mask], "w": w, "x": x, "y": garbage((9, 5))}
    arguments |= {"relations": 3, "c_in": 4, "c_out": 5, **csr_arguments(mask)}
    return arguments, {"y": np.einsum("ij,ijoc,jc->io", mask, w[types], x)}


@T.prim_func
def relation_major(
    a: T.handle,
    w: T.handle,
    x: T.handle,
    y: T.handle,
    indptr_j: T.handle,
    indices_j: T.handle,
    indptr_k: T.handle,
    indices_k: T.handle,
    relations: T.int32,
    nodes: T.int32,
    nnz_j: T.int32,
    nnz_k: T.int32,
    c_in: T.int32,
    c_out: T.int32,
) -> None:
    R = T.dense_fixed(relations)
    Dst = T.sparse_variable(R, (nodes, nnz_j), (indptr_j, indices_j))
    Src = T.sparse_variable(Dst, (nodes, nnz_k), (indptr_k, indices_k))
    Node = T.dense_fixed(nodes)
    In = T.dense_fixed(c_in)
    Out = T.dense_fixed(c_out)
    A = T.match_sparse_buffer(a, (R, Dst, Src))
    W = T.match_sparse_buffer(w, (R, Out, In))
    X = T.match_sparse_buffer(x, (Node, In))
    Y = T.match_sparse_buffer(y, (Node, Out))
    with T.sp_iter([Out, R, Dst, Src, In], "SSSRR", "rgcn") as [fo, r, i, j, fi]:
        with T.init():
            Y[i, fo] = 0.0
        Y[i, fo] += A[r, i, j] * W[r, fo, fi] * X[j, fi]


def relation_arguments(a, w, x):
    """The arguments of ``relation_major`` for a dense ``[relation, dst, src]`` array."""
    (relations, c_out, c_in), nodes = w.shape, len(x)
    return {
        **{"a": a[a != 0], "w": w, "x": x, "y": garbage((nodes, c_out))},
        **{"relations": relations, "nodes": nodes, "c_in": c_in, "c_out": c_out},
        **csf_arguments(a != 0),
    }


@case(relation_major)
def rgcn_csf(rng):
    a = values(rng, 4, 8, 8) * pattern(rng, 4, 8, 8, density=0.25)
    a[2] = 0
    w, x = values(rng, 4, 5, 3), values(rng, 8, 3)
    return relation_arguments(a, w, x), {"y": np.einsum("rij,roc,jc->io", a, w, x)}
