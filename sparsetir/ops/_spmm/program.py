"""SpMM in the language."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.script import tir as T

_COMBINE = {"sum": lambda a, b: a + b, "mean": lambda a, b: a + b, "max": T.max, "min": T.min}
_START = {"sum": 0.0, "mean": 0.0, "max": float("-inf"), "min": float("inf")}


def spmm(
    feat: int, width: int, panel: int, reduce: str, dtype: str, accumulator: str, idtype: str
) -> PrimFunc:
    """Where the sums are not yet the result, the iteration ``finish`` makes them so.

    The product runs over ``width`` features, of which those past ``feat`` are dropped. With a
    ``panel``, ``X`` is first copied into panels of that many features.
    """
    size, combine, start = getattr(T, idtype), _COMBINE[reduce], _START[reduce]
    finishes = reduce != "sum" or dtype != accumulator

    def dense(X: Any, j: Expr, f: Expr) -> Expr:
        return X[f // panel, j, f % panel] if panel else X[j, f]

    def finished(total: Expr, count: Expr) -> Expr:
        if reduce == "mean":
            return total / T.cast(T.max(count, 1), accumulator)
        return (
            total if reduce == "sum" else T.if_then_else(count > 0, total, T.cast(0, accumulator))
        )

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
