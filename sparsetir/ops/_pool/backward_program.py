"""The backward passes of pooling, in the language."""

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.ops._options import Options
from sparsetir.script import tir as T


def max_gradient(channels: int, options: Options, idtype: str) -> PrimFunc:
    """A window's gradient goes to the first of its maxima in the grid's order, as in torch.

    A window lists its sites in that order. Its maximum is found again, so that the result of the
    forward pass may be changed in place.
    """
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator

    def beats(value: Expr, best: Expr) -> Expr:
        return T.Or(T.cast(value, sums) > best, T.isnan(T.cast(value, sums)))

    @T.prim_func
    def max_gradient(
        x: T.handle,
        dy: T.handle,
        dx: T.handle,
        indptr: T.handle,
        indices: T.handle,
        window_starts: T.handle,
        windows: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Window = T.dense_fixed(rows, idtype)
        Member = T.sparse_variable(Window, (cols, nnz), (indptr, indices), idtype, sorted=False)
        Site = T.dense_fixed(cols, idtype)
        Around = T.sparse_variable(Site, (rows, nnz), (window_starts, windows), idtype)
        Feat = T.dense_fixed(channels)
        X = T.match_sparse_buffer(x, (Site, Feat), dtype)
        DY = T.match_sparse_buffer(dy, (Window, Feat), dtype)
        DX = T.match_sparse_buffer(dx, (Site, Feat), dtype)
        Best = T.alloc_sparse_buffer((Window, Feat), sums)
        Winner = T.alloc_sparse_buffer((Window, Feat), idtype)
        Sums = T.alloc_sparse_buffer((Site, Feat), sums) if options.is_half else DX
        with T.sp_iter([Window], "S", "window") as [i]:
            with T.sp_iter([Feat], "S", "start") as [f]:
                Best[i, f] = T.cast(float("-inf"), sums)
                Winner[i, f] = -1
            with T.sp_iter([Member, Feat], "SS", "find") as [j, f]:
                Winner[i, f] = T.Select(
                    Winner[i, f] < 0 or beats(X[j, f], Best[i, f]), j, Winner[i, f]
                )
                Best[i, f] = T.Select(beats(X[j, f], Best[i, f]), T.cast(X[j, f], sums), Best[i, f])
        with T.sp_iter([Site, Around, Feat], "SRS", "gather") as [j, i, f]:
            with T.init():
                Sums[j, f] = 0.0
            Sums[j, f] += T.Select(Winner[i, f] == j, T.cast(DY[i, f], sums), T.cast(0, sums))
        if options.is_half:
            with T.sp_iter([Site, Feat], "SS", "finish") as [j, f]:
                DX[j, f] = T.cast(Sums[j, f], dtype)

    return max_gradient


def avg_gradient(channels: int, options: Options, idtype: str) -> PrimFunc:
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator

    @T.prim_func
    def avg_gradient(
        dy: T.handle,
        dx: T.handle,
        indptr: T.handle,
        window_starts: T.handle,
        windows: T.handle,
        rows: size,
        cols: size,
        nnz: size,
    ) -> None:
        Window = T.dense_fixed(rows, idtype)
        Site = T.dense_fixed(cols, idtype)
        Around = T.sparse_variable(Site, (rows, nnz), (window_starts, windows), idtype)
        Feat = T.dense_fixed(channels)
        Starts = T.match_sparse_buffer(indptr, (Window,), idtype, extra_storage=1)
        DY = T.match_sparse_buffer(dy, (Window, Feat), dtype)
        DX = T.match_sparse_buffer(dx, (Site, Feat), dtype)
        Sums = T.alloc_sparse_buffer((Site, Feat), sums) if options.is_half else DX
        with T.sp_iter([Site, Around, Feat], "SRS", "gather") as [j, i, f]:
            with T.init():
                Sums[j, f] = 0.0
            Sums[j, f] += T.cast(DY[i, f], sums) / T.cast(Starts[i + 1] - Starts[i], sums)
        if options.is_half:
            with T.sp_iter([Site, Feat], "SS", "finish") as [j, f]:
                DX[j, f] = T.cast(Sums[j, f], dtype)

    return avg_gradient
