"""Kernels that move per-entry values between the user's order and a format's."""

from tvm.tirx import PrimFunc

from sparsetir.script import tir as T


def gather(dtype: str, idtype: str) -> PrimFunc:
    """A slot whose source is -1 gets 0."""
    size = getattr(T, idtype)

    @T.prim_func
    def gather(values: T.handle, out: T.handle, source: T.handle, nnz: size, slots: size) -> None:
        Entry = T.dense_fixed(nnz, idtype)
        Slot = T.dense_fixed(slots, idtype)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        Source = T.match_sparse_buffer(source, (Slot,), idtype)
        Out = T.match_sparse_buffer(out, (Slot,), dtype)
        with T.sp_iter([Slot], "S", "gather") as [s]:
            Out[s] = Values[Source[s]]

    return gather


def gather_sums(dtype: str, idtype: str) -> PrimFunc:
    """Each slot gets the sum of the entries that it lists."""
    size = getattr(T, idtype)

    @T.prim_func
    def gather_sums(
        values: T.handle, out: T.handle, indptr: T.handle, source: T.handle, nnz: size, slots: size
    ) -> None:
        Entry = T.dense_fixed(nnz, idtype)
        Slot = T.dense_fixed(slots, idtype)
        Member = T.sparse_variable(Slot, (nnz, nnz), (indptr, source), idtype, sorted=False)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        Out = T.match_sparse_buffer(out, (Slot,), dtype)
        with T.sp_iter([Slot, Member], "SR", "gather") as [s, e]:
            with T.init():
                Out[s] = 0.0
            Out[s] += Values[e]

    return gather_sums
