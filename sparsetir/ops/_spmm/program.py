"""SpMM in the language."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.ir.program import decode, encode
from sparsetir.ops._mending import doubts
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
    feat: int,
    width: int,
    panel: int,
    reduce: str,
    dtype: str,
    accumulator: str,
    idtype: str,
    patch: tuple[int, int] | None = None,
) -> PrimFunc:
    """Where the sums are not yet the result, the iteration ``finish`` makes them so.

    The product runs over ``width`` features, of which those past ``feat`` are dropped. With a
    ``panel``, ``X`` is first copied into panels of that many features.

    A ``patch`` is the height of the tiles that the product will run in, and a number of features.
    The iteration ``mend`` then redoes each patch of the result that is not finite. An Inf or NaN
    in ``X`` spoils all its rows, so only those that ``watched`` marks are looked at.
    ``places``, unless it is empty, says where ``a`` holds each entry's value.
    """
    mends, (height, lanes) = patch is not None, patch or (1, 1)
    size, combine, start = getattr(T, idtype), _COMBINE[reduce], _START[reduce]
    finishes, finished = reduce != "sum" or dtype != accumulator, _finisher(reduce, accumulator)

    def place(Places: Any, count: Expr, entry: Expr) -> Expr:
        return T.if_then_else(count > 0, Places[entry], entry)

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
        places: T.handle,
        watched: T.handle,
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
        if mends:
            n_places = size()
            Band = T.dense_fixed((rows + (height - 1)) // height, idtype)
            Within = T.dense_fixed(height)
            Strip = T.dense_fixed(-(-feat // lanes))
            Across = T.dense_fixed(lanes)
            Placed = T.dense_fixed(n_places, idtype)
            Columns = T.match_sparse_buffer(indices, (Row, Nbr), idtype)
            Places = T.match_sparse_buffer(places, (Placed,), idtype)
            Watched = T.match_sparse_buffer(watched, (Within,), idtype)
            with T.sp_iter([Band, Strip], "SS", "mend") as [b, t]:
                Doubts = T.alloc_buffer((1,), "int32", scope="local")
                Doubts[0] = 0
                with T.sp_iter([Within], "R", "look") as [r]:
                    if Watched[r] > 0:
                        with T.sp_iter([Across], "R", "check") as [n]:
                            Doubts[0] += doubts(Y[b * height + r, t * lanes + n], accumulator)
                if Doubts[0] > 0:
                    with T.sp_iter([Within], "S", "redo") as [r]:
                        Total = T.alloc_buffer((lanes,), accumulator, scope="local")
                        i = b * height + r
                        with T.sp_iter([Across], "S", "restart") as [n]:
                            Total[n] = 0.0
                        for e in T.serial(Starts[i + 1] - Starts[i]):
                            with T.sp_iter([Across], "S", "resum") as [n]:
                                Total[n] += T.cast(
                                    A[i, T.position(place(Places, n_places, Starts[i] + e))],
                                    accumulator,
                                ) * T.cast(
                                    X[Columns[i, T.position(Starts[i] + e)], t * lanes + n],
                                    accumulator,
                                )
                        with T.sp_iter([Across], "S", "refinish") as [n]:
                            Y[b * height + r, t * lanes + n] = T.cast(
                                finished(Total[n], Starts[i + 1] - Starts[i]), dtype
                            )

    return spmm if mends else _without(spmm, {"places", "watched"})


def _without(func: PrimFunc, handles: set[str]) -> PrimFunc:
    program = decode(func)
    return encode(program.update(params=tuple(p for p in program.params if p.name not in handles)))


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
