"""SpMM in the language."""

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.script import tir as T

_COMBINE = {"sum": lambda a, b: a + b, "mean": lambda a, b: a + b, "max": T.max, "min": T.min}
_START = {"sum": 0.0, "mean": 0.0, "max": float("-inf"), "min": float("inf")}


def spmm(feat: int, width: int, reduce: str, dtype: str, accumulator: str, idtype: str) -> PrimFunc:
    """Where the sums are not yet the result, the iteration ``finish`` makes them so.

    The product runs over ``width`` features, of which those past ``feat`` are dropped.
    """
    size, combine, start = getattr(T, idtype), _COMBINE[reduce], _START[reduce]
    finishes = reduce != "sum" or dtype != accumulator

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
        A = T.match_sparse_buffer(a, (Row, Nbr), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Starts = T.match_sparse_buffer(indptr, (Row,), idtype, extra_storage=1)
        Sums = T.alloc_sparse_buffer((Row, Feat), accumulator) if finishes else Y
        with T.sp_iter([Row, Nbr, Width], "SRS", "spmm") as [i, j, f]:
            with T.init():
                Sums[i, f] = T.cast(start, accumulator)
            Sums[i, f] = combine(
                Sums[i, f], T.cast(A[i, j], accumulator) * T.cast(X[j, f], accumulator)
            )
        if finishes:
            with T.sp_iter([Row, Feat], "SS", "finish") as [i, f]:
                Y[i, f] = T.cast(finished(Sums[i, f], Starts[i + 1] - Starts[i]), dtype)

    return spmm
