"""The weight gradient in the language."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.weight_gradient.patches import patches_of, sides_of
from sparsetir.ops._gms.weight_gradient.stages import STAGE_ROWS
from sparsetir.script import tir as T


def weight_gradient(settings: Settings) -> PrimFunc:
    """``settings`` are the forward kernel's. Products of channels past a block's are dropped."""
    options, idtype, size = settings.options, settings.idtype, getattr(T, settings.idtype)
    dtype, sums, scope = options.dtype, options.accumulator, "shared" if options.on_gpu else "local"
    c_in, c_out, blocks, patches = (
        settings.c_in,
        settings.c_out,
        settings.blocks,
        patches_of(settings),
    )
    is_ragged, is_weighted = settings.is_ragged, settings.is_weighted
    is_depthwise, (down, across) = settings.is_depthwise, sides_of(settings)
    inputs, outputs, stored = down.channels, across.channels, settings.stored
    gathered = across.patch if is_depthwise else down.patch

    def block(q: Expr) -> Any:
        return q // (down.patches * across.patches) if blocks > 1 else 0

    def top(q: Expr) -> Any:
        return q // across.patches % down.patches * down.patch if down.patches > 1 else 0

    def left(q: Expr) -> Any:
        return q % across.patches * across.patch if across.patches > 1 else 0

    def patch_of(b: Expr, k: Expr, o: Expr) -> Expr:
        return (b * down.patches + k // down.patch) * across.patches + o // across.patch

    def first_input(q: Expr) -> Any:
        return left(q) if is_depthwise else block(q) * inputs + top(q)

    def factor(d: Expr, h: Expr, a: Expr, n: Expr) -> Expr:
        return a * across.size + n if is_depthwise else d * down.size + h

    def at(dimension: int, *channels: Expr) -> Any:
        return settings.weight_at(*channels)[dimension]

    @T.prim_func
    def weight_gradient(
        x: T.handle,
        dy: T.handle,
        dw: T.handle,
        values: T.handle,
        edges: T.handle,
        chunk_starts: T.handle,
        chunks: T.handle,
        stage_starts: T.handle,
        rows: T.handle,
        source_starts: T.handle,
        sources: T.handle,
        n_in: size,
        n_out: size,
        n_relations: size,
        n_chunks: size,
        n_stages: size,
        n_sources: size,
    ) -> None:
        Chunk = T.dense_fixed(n_chunks, idtype)
        Stage = T.dense_variable(Chunk, (n_stages, n_stages), stage_starts, idtype)
        Row = T.sparse_fixed(Stage, (n_out + 1, STAGE_ROWS), rows, idtype, sorted=False)
        Source = (
            T.sparse_variable(
                Row, (n_in, n_sources), (source_starts, sources), idtype, sorted=False
            )
            if is_ragged
            else T.sparse_fixed(Row, (n_in + 1, 1), sources, idtype)
        )
        Relation = T.dense_fixed(n_relations, idtype)
        Member = T.sparse_variable(Relation, (n_chunks, n_chunks), (chunk_starts, chunks), idtype)
        Input = T.dense_fixed(n_in, idtype)
        Output = T.dense_fixed(n_out, idtype)
        Edge = T.dense_fixed(n_sources, idtype)
        In = T.dense_fixed(c_in)
        Out = T.dense_fixed(c_out)
        StoredIn = T.dense_fixed(stored[0])
        StoredOut = T.dense_fixed(stored[1])
        Block = T.dense_fixed(blocks)
        BlockIn = T.dense_fixed(inputs)
        BlockOut = T.dense_fixed(outputs)
        Tall = T.dense_fixed(down.patch)
        Patch = T.dense_fixed(patches)
        PatchIn = T.dense_fixed(gathered)
        PatchOut = T.dense_fixed(across.patch)
        Down = T.dense_fixed(down.tiles)
        Across = T.dense_fixed(across.tiles)
        Height = T.dense_fixed(down.size)
        Lane = T.dense_fixed(across.size)

        X = T.match_sparse_buffer(x, (Input, In), dtype)
        DY = T.match_sparse_buffer(dy, (Output, Out), dtype)
        DW = T.match_sparse_buffer(dw, settings.in_order(Relation, StoredIn, StoredOut), dtype)
        Values = T.match_sparse_buffer(values, (Edge,), dtype) if is_weighted else X
        Edges = (
            T.match_sparse_buffer(edges, (Chunk, Stage, Row, Source), idtype) if is_weighted else X
        )
        Left = T.alloc_sparse_buffer((Patch, Chunk, Stage, Row, PatchIn), sums, scope)
        Right = T.alloc_sparse_buffer((Patch, Chunk, Stage, Row, PatchOut), sums, scope)
        Products = T.alloc_sparse_buffer(
            (Patch, Chunk, Stage, Down, Across, Height, Lane), sums, "local"
        )
        Sums = T.alloc_sparse_buffer((Patch, Chunk, Down, Across, Height, Lane), sums, "local")
        Partial = T.alloc_sparse_buffer((Chunk, Patch, Tall, PatchOut), sums)
        Totals = T.alloc_sparse_buffer((Relation, Patch, Tall, PatchOut), sums)

        with T.sp_iter([Chunk, Patch], "SS", "chunk") as [p, q]:
            with T.sp_iter([Down, Across, Height, Lane], "SSSS", "start") as [d, a, h, n]:
                Sums[q, p, d, a, h, n] = 0.0
            with T.sp_iter([Stage], "S", "stage") as [t]:
                with T.sp_iter([Row, Source, PatchIn], "SRS", "left") as [i, j, c]:
                    with T.init():
                        Left[q, p, t, i, c] = 0.0
                    if is_weighted:
                        Left[q, p, t, i, c] += T.cast(Values[Edges[p, t, i, j]], sums) * T.cast(
                            X[j, first_input(q) + c], sums
                        )
                    else:
                        Left[q, p, t, i, c] += T.cast(X[j, first_input(q) + c], sums)
                with T.sp_iter([Row, PatchOut], "SS", "right") as [i, c]:
                    Right[q, p, t, i, c] = T.cast(DY[i, block(q) * outputs + left(q) + c], sums)
                with T.sp_iter([Down, Across], "SS", "tile") as [d, a]:
                    with T.sp_iter([Row, Height, Lane], "RSS", "matmul") as [i, h, n]:
                        with T.init():
                            Products[q, p, t, d, a, h, n] = 0.0
                        Products[q, p, t, d, a, h, n] += (
                            Left[q, p, t, i, factor(d, h, a, n)]
                            * Right[q, p, t, i, a * across.size + n]
                        )
                    with T.sp_iter([Height, Lane], "SS", "add") as [h, n]:
                        Sums[q, p, d, a, h, n] += Products[q, p, t, d, a, h, n]
            with T.sp_iter([Down, Across, Height, Lane], "SSSS", "store") as [d, a, h, n]:
                Partial[p, q, d * down.size + h, a * across.size + n] = Sums[q, p, d, a, h, n]
        with T.sp_iter([Relation, Patch, Tall, Member, PatchOut], "SSSRS", "join") as [
            r,
            q,
            k,
            p,
            o,
        ]:
            with T.init():
                Totals[r, q, k, o] = 0.0
            Totals[r, q, k, o] += Partial[p, q, k, o]
        with T.sp_iter([Relation, Block, BlockIn, BlockOut], "SSSS", "finish") as [r, b, k, o]:
            DW[at(0, r, b, k, o), at(1, r, b, k, o), at(2, r, b, k, o)] = T.cast(
                Totals[r, patch_of(b, k, o), k % down.patch, o % across.patch], dtype
            )

    return weight_gradient
