"""Puts per-entry values in the order in which a kernel walks them."""

from tvm.tirx import PrimFunc

from sparsetir.script import tir as T


def gather(dtype: str, idtype: str) -> PrimFunc:
    """A slot whose source is -1 gets 0."""
    size = getattr(T, idtype)

    @T.prim_func
    def gather(values: T.handle, source: T.handle, out: T.handle, nnz: size, slots: size) -> None:
        Entry = T.dense_fixed(nnz, idtype)
        Slot = T.dense_fixed(slots, idtype)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        Source = T.match_sparse_buffer(source, (Slot,), idtype)
        Out = T.match_sparse_buffer(out, (Slot,), dtype)
        with T.sp_iter([Slot], "S", "gather") as [s]:
            Out[s] = Values[Source[s]]

    return gather
