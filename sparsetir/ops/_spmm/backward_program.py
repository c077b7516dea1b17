"""The parts of SpMM's backward pass that are no SpMM or SDDMM themselves, in the language."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.ops._options import Options
from sparsetir.script import tir as T


def divided(options: Options, idtype: str) -> PrimFunc:
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator

    @T.prim_func
    def divided(values: T.handle, out: T.handle, counts: T.handle, nnz: size) -> None:
        Entry = T.dense_fixed(nnz, idtype)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        Out = T.match_sparse_buffer(out, (Entry,), dtype)
        Counts = T.match_sparse_buffer(counts, (Entry,), idtype)
        with T.sp_iter([Entry], "S", "divide") as [e]:
            Out[e] = T.cast(T.cast(Values[e], sums) / T.cast(Counts[e], sums), dtype)

    return divided


def _if_extreme(options: Options) -> Any:
    """Gives ``share`` where a product, rounded as the forward pass rounds it, is the result."""
    dtype, sums = options.dtype, options.accumulator

    def if_extreme(value: Expr, x: Expr, y: Expr, share: Expr) -> Expr:
        product = T.cast(T.cast(T.cast(value, sums) * T.cast(x, sums), dtype), sums)
        return T.Select(product == T.cast(y, sums), share, T.cast(0, sums))

    return if_extreme


def shares(feat: int, options: Options, idtype: str) -> PrimFunc:
    """What each of the tied extremes gets of a result's gradient."""
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator
    if_extreme, one = _if_extreme(options), T.FloatImm(sums, 1)

    @T.prim_func
    def shares(
        values: T.handle,
        x: T.handle,
        y: T.handle,
        grad: T.handle,
        out: T.handle,
        indptr: T.handle,
        indices: T.handle,
        places: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Row = T.dense_fixed(rows, idtype)
        Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), idtype, sorted=False)
        Place = T.sparse_fixed(Nbr, (nnz, 1), places, idtype)
        Col = T.dense_fixed(cols, idtype)
        Entry = T.dense_fixed(nnz, idtype)
        Feat = T.dense_fixed(feat)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Grad = T.match_sparse_buffer(grad, (Row, Feat), dtype)
        Out = T.match_sparse_buffer(out, (Row, Feat), sums)
        with T.sp_iter([Row, Nbr, Place, Feat], "SRRS", "count") as [i, j, e, f]:
            with T.init():
                Out[i, f] = 0.0
            Out[i, f] += if_extreme(Values[e], X[j, f], Y[i, f], one)
        with T.sp_iter([Row, Feat], "SS", "share") as [i, f]:
            Out[i, f] = T.cast(Grad[i, f], sums) / T.max(Out[i, f], one)

    return shares


def dense_gradient(feat: int, options: Options, idtype: str) -> PrimFunc:
    """Runs over the transposed structure, and so needs no atomics."""
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator
    if_extreme = _if_extreme(options)

    @T.prim_func
    def dense_gradient(
        values: T.handle,
        x: T.handle,
        y: T.handle,
        shares: T.handle,
        out: T.handle,
        indptr: T.handle,
        indices: T.handle,
        places: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Col = T.dense_fixed(cols, idtype)
        Nbr = T.sparse_variable(Col, (rows, nnz), (indptr, indices), idtype, sorted=False)
        Place = T.sparse_fixed(Nbr, (nnz, 1), places, idtype)
        Row = T.dense_fixed(rows, idtype)
        Entry = T.dense_fixed(nnz, idtype)
        Feat = T.dense_fixed(feat)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Shares = T.match_sparse_buffer(shares, (Row, Feat), sums)
        Out = T.match_sparse_buffer(out, (Col, Feat), dtype)
        with T.sp_iter([Col, Nbr, Place, Feat], "SRRS", "gather") as [j, i, e, f]:
            with T.init():
                Out[j, f] = 0.0
            Out[j, f] += T.cast(
                if_extreme(Values[e], X[j, f], Y[i, f], T.cast(Values[e], sums) * Shares[i, f]),
                dtype,
            )

    return dense_gradient


def value_gradient(feat: int, options: Options, idtype: str) -> PrimFunc:
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator
    if_extreme = _if_extreme(options)

    @T.prim_func
    def value_gradient(
        values: T.handle,
        x: T.handle,
        y: T.handle,
        shares: T.handle,
        out: T.handle,
        row_of: T.handle,
        col_of: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Entry = T.dense_fixed(nnz, idtype)
        RowOf = T.sparse_fixed(Entry, (rows, 1), row_of, idtype)
        ColOf = T.sparse_fixed(RowOf, (cols, 1), col_of, idtype)
        Row = T.dense_fixed(rows, idtype)
        Col = T.dense_fixed(cols, idtype)
        Feat = T.dense_fixed(feat)
        Values = T.match_sparse_buffer(values, (Entry,), dtype)
        X = T.match_sparse_buffer(x, (Col, Feat), dtype)
        Y = T.match_sparse_buffer(y, (Row, Feat), dtype)
        Shares = T.match_sparse_buffer(shares, (Row, Feat), sums)
        Out = T.match_sparse_buffer(out, (Entry,), dtype)
        with T.sp_iter([Entry, RowOf, ColOf, Feat], "SRRR", "dot") as [e, i, j, f]:
            with T.init():
                Out[e] = 0.0
            Out[e] += T.cast(
                if_extreme(Values[e], X[j, f], Y[i, f], T.cast(X[j, f], sums) * Shares[i, f]), dtype
            )

    return value_gradient
