"""SpMM in the language."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.script import tir as T

_COMBINE = {"sum": lambda a, b: a + b, "mean": lambda a, b: a + b, "max": T.max, "min": T.min}
_START = {"sum": 0.0, "mean": 0.0, "max": float("-inf"), "min": float("inf")}


def _finisher(reduce: str, accumulator: str) -> Any:
    def finished(total: Expr, count: Expr) -> Expr:
        if reduce == "mean":
            return total / T.cast(T.max(count, 1), accumulator)
        return (
            total if reduce == "sum" else T.if_then_else(count > 0, total, T.cast(0, accumulator))
        )

    return finished


def spmm(
    feat: int, width: int, panel: int, reduce: str, dtype: str, accumulator: str, idtype: str
) -> PrimFunc:
    """Where the sums are not yet the result, the iteration ``finish`` makes them so.

    The product runs over ``width`` features, of which those past ``feat`` are dropped. With a
    ``panel``, ``X`` is first copied into panels of that many features.
    """
    size, combine, start = getattr(T, idtype), _COMBINE[reduce], _START[reduce]
    finishes, finished = reduce != "sum" or dtype != accumulator, _finisher(reduce, accumulator)

    def dense(X: Any, j: Expr, f: Expr) -> Expr:
        return X[f // panel, j, f % panel] if panel else X[j, f]

    @T.prim_func
    def spmm(
        a: T.handle,
        x: T.handle,
        y: T.handle,
        indptr: T.handle,
        indices: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Row = T.dense_fixed(rows, idtype)
        Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), idtype, sorted=False)
        Col = T.dense_fixed(cols, idtype)
        Feat = T.dense_fixed(feat)
        Width = T.dense_fixed(width)
        if panel > 0:
            Panel = T.dense_fixed(-(-feat // panel))
            Lane = T.dense_fixed(panel)
        A = T.match_sparse_buffer(a, (Row, Nbr), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Starts = T.match_sparse_buffer(indptr, (Row,), idtype, extra_storage=1)
        Sums = T.alloc_sparse_buffer((Row, Feat), accumulator) if finishes else Y
        Panels = T.alloc_sparse_buffer((Panel, Col, Lane), dtype) if panel > 0 else X
        if panel > 0:
            with T.sp_iter([Col, Panel, Lane], "SSS", "pack") as [j, p, n]:
                if p * panel + n < feat:
                    Panels[p, j, n] = X[j, p * panel + n]
        with T.sp_iter([Row, Nbr, Width], "SRS", "spmm") as [i, j, f]:
            with T.init():
                Sums[i, f] = T.cast(start, accumulator)
            Sums[i, f] = combine(
                Sums[i, f], T.cast(A[i, j], accumulator) * T.cast(dense(Panels, j, f), accumulator)
            )
        if finishes:
            with T.sp_iter([Row, Feat], "SS", "finish") as [i, f]:
                Y[i, f] = T.cast(finished(Sums[i, f], Starts[i + 1] - Starts[i]), dtype)

    return spmm


def over_segments(
    feat: int, width: int, reduce: str, dtype: str, accumulator: str, idtype: str
) -> PrimFunc:
    """A segment is a whole row, or a part of one. Its other number is -1.

    A thread sums a strip of ``width`` features.
    """
    size, combine, start = getattr(T, idtype), _COMBINE[reduce], _START[reduce]
    finished = _finisher(reduce, accumulator)

    @T.prim_func
    def spmm(
        a: T.handle,
        x: T.handle,
        y: T.handle,
        indptr: T.handle,
        indices: T.handle,
        row_of: T.handle,
        part_of: T.handle,
        part_indptr: T.handle,
        part_ids: T.handle,
        cut_rows: T.handle,
        cut_lengths: T.handle,
        rows: size,
        cols: size,
        nnz: size,
        segments: size,
        parts: size,
        cuts: size,
    ) -> None:
        T.func_attr({"distinct": ["row_of", "part_of", "cut_rows"]})
        Segment = T.dense_fixed(segments, idtype)
        Nbr = T.sparse_variable(Segment, (cols, nnz), (indptr, indices), idtype, sorted=False)
        Cut = T.dense_fixed(cuts, idtype)
        Member = T.sparse_variable(Cut, (parts, parts), (part_indptr, part_ids), idtype)
        Row = T.dense_fixed(rows, idtype)
        Col = T.dense_fixed(cols, idtype)
        Part = T.dense_fixed(parts, idtype)
        Feat = T.dense_fixed(feat)
        Strip = T.dense_fixed(-(-feat // width))
        Lane = T.dense_fixed(width)
        A = T.match_sparse_buffer(a, (Segment, Nbr), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Starts = T.match_sparse_buffer(indptr, (Segment,), idtype, extra_storage=1)
        RowOf = T.match_sparse_buffer(row_of, (Segment,), idtype)
        PartOf = T.match_sparse_buffer(part_of, (Segment,), idtype)
        CutRows = T.match_sparse_buffer(cut_rows, (Cut,), idtype)
        CutLengths = T.match_sparse_buffer(cut_lengths, (Cut,), idtype)
        Parts = T.alloc_sparse_buffer((Part, Feat), accumulator)
        with T.sp_iter([Segment, Strip], "SS", "segment") as [s, t]:
            Sums = T.alloc_buffer((width,), accumulator, scope="local")
            with T.sp_iter([Lane], "S", "start") as [f]:
                Sums[f] = T.cast(start, accumulator)
            with T.sp_iter([Nbr, Lane], "RS", "spmm") as [j, f]:
                Sums[f] = combine(
                    Sums[f], T.cast(A[s, j], accumulator) * T.cast(X[j, t * width + f], accumulator)
                )
            if RowOf[s] >= 0:
                with T.sp_iter([Lane], "S", "finish") as [f]:
                    Y[RowOf[s], t * width + f] = T.cast(
                        finished(Sums[f], Starts[s + 1] - Starts[s]), dtype
                    )
            else:
                with T.sp_iter([Lane], "S", "keep") as [f]:
                    Parts[PartOf[s], t * width + f] = Sums[f]
        with T.sp_iter([Cut, Strip], "SS", "cut") as [c, t]:
            Joined = T.alloc_buffer((width,), accumulator, scope="local")
            with T.sp_iter([Lane], "S", "start_cut") as [f]:
                Joined[f] = T.cast(start, accumulator)
            with T.sp_iter([Member, Lane], "RS", "join") as [p, f]:
                Joined[f] = combine(Joined[f], Parts[p, t * width + f])
            with T.sp_iter([Lane], "S", "finish_cut") as [f]:
                Y[CutRows[c], t * width + f] = T.cast(finished(Joined[f], CutLengths[c]), dtype)

    return spmm
