"""Copies from one format into another."""

from sparsetir.script import tir as T
from tests.kernels.case import case, garbage
from tests.kernels.structures import csr, csr_arguments, pattern, tiles, values


@T.prim_func
def to_blocks(
    a: T.handle,
    b: T.handle,
    indptr: T.handle,
    indices: T.handle,
    block_indptr: T.handle,
    block_indices: T.handle,
    rows: T.int32,
    cols: T.int32,
    nnz: T.int32,
    blocks: T.int32,
) -> None:
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
    IO = T.dense_fixed((rows + 3) // 4)
    JO = T.sparse_variable(IO, ((cols + 3) // 4, blocks), (block_indptr, block_indices))
    II = T.dense_fixed(4)
    JI = T.dense_fixed(4)
    A = T.match_sparse_buffer(a, (I, J))
    B = T.match_sparse_buffer(b, (IO, JO, II, JI))
    with T.sp_iter([IO, JO, II, JI], "SSSS", "clear") as [io, jo, ii, ji]:
        B[io, jo, ii, ji] = 0.0
    with T.sp_iter([I, J], "SS", "copy") as [i, j]:
        B[i // 4, j // 4, i % 4, j % 4] = A[i, j]


@case(to_blocks)
def csr_to_bsr(rng):
    mask = pattern(rng, 16, 20, density=0.1)
    mask[8:12] = False
    a, stored = values(rng, 16, 20) * mask, tiles(mask, 4, 4).any(axis=(2, 3))
    indptr, indices = csr(stored)
    arguments = {"a": a[mask], "b": garbage((len(indices), 4, 4)), **csr_arguments(mask)}
    arguments |= {"block_indptr": indptr, "block_indices": indices, "blocks": len(indices)}
    return arguments, {"b": tiles(a, 4, 4)[stored]}
