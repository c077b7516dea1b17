"""The softmax of each row's entries in the language."""

from typing import TYPE_CHECKING

from tvm.tirx import PrimFunc

from sparsetir.script import tir as T

if TYPE_CHECKING:
    from sparsetir.ops._softmax.kernels import Settings


def edge_softmax(settings: "Settings") -> PrimFunc:
    """A row lists the places of its entries in the user's order, so no score is moved."""
    idtype, size = settings.idtype, getattr(T, settings.idtype)
    dtype, sums = settings.options.dtype, settings.options.accumulator

    @T.prim_func
    def edge_softmax(
        scores: T.handle,
        out: T.handle,
        indptr: T.handle,
        places: T.handle,
        rows: size,
        nnz: size,
        heads: size,
    ) -> None:
        T.func_attr({"distinct": ["places"]})
        Row = T.dense_fixed(rows, idtype)
        Member = T.sparse_variable(Row, (nnz, nnz), (indptr, places), idtype, sorted=False)
        Entry = T.dense_fixed(nnz, idtype)
        Head = T.dense_fixed(heads, idtype)
        Scores = T.match_sparse_buffer(scores, (Entry, Head), dtype)
        Out = T.match_sparse_buffer(out, (Entry, Head), dtype)
        with T.sp_iter([Row, Head], "SS", "row") as [i, h]:
            Peak = T.alloc_buffer((1,), sums, scope="local")
            Total = T.alloc_buffer((1,), sums, scope="local")
            # A finite peak keeps -inf from being subtracted from itself.
            Peak[0] = T.min_value(sums)
            Total[0] = 0.0
            with T.sp_iter([Member], "R", "peak") as [e]:
                Peak[0] = T.max(Peak[0], T.cast(Scores[e, h], sums))
            with T.sp_iter([Member], "R", "total") as [e]:
                Total[0] += T.exp(T.cast(Scores[e, h], sums) - Peak[0])
            # The peak's own term is 1, so only a row with nothing but -inf has less.
            with T.sp_iter([Member], "S", "share") as [e]:
                Out[e, h] = T.cast(
                    T.exp(T.cast(Scores[e, h], sums) - Peak[0]) / T.max(Total[0], T.cast(1, sums)),
                    dtype,
                )

    return edge_softmax


def score_gradients(settings: "Settings") -> PrimFunc:
    """A score's gradient is its share, times how far the share's own is above the row's mean."""
    idtype, size = settings.idtype, getattr(T, settings.idtype)
    dtype, sums = settings.options.dtype, settings.options.accumulator

    @T.prim_func
    def score_gradients(
        out: T.handle,
        d_out: T.handle,
        d_scores: T.handle,
        indptr: T.handle,
        places: T.handle,
        rows: size,
        nnz: size,
        heads: size,
    ) -> None:
        T.func_attr({"distinct": ["places"]})
        Row = T.dense_fixed(rows, idtype)
        Member = T.sparse_variable(Row, (nnz, nnz), (indptr, places), idtype, sorted=False)
        Entry = T.dense_fixed(nnz, idtype)
        Head = T.dense_fixed(heads, idtype)
        Out = T.match_sparse_buffer(out, (Entry, Head), dtype)
        dOut = T.match_sparse_buffer(d_out, (Entry, Head), dtype)
        dScores = T.match_sparse_buffer(d_scores, (Entry, Head), dtype)
        with T.sp_iter([Row, Head], "SS", "row") as [i, h]:
            Mean = T.alloc_buffer((1,), sums, scope="local")
            Mean[0] = 0.0
            with T.sp_iter([Member], "R", "mean") as [e]:
                Mean[0] += T.cast(Out[e, h], sums) * T.cast(dOut[e, h], sums)
            with T.sp_iter([Member], "S", "slope") as [e]:
                dScores[e, h] = T.cast(
                    T.cast(Out[e, h], sums) * (T.cast(dOut[e, h], sums) - Mean[0]), dtype
                )

    return score_gradients
