"""``Y[row] += (the sum of X[source]) @ W[relation]``, a tile of rows at a time.

The output's rows are cut into parts of ``span``. A part lists its tiles, each of one relation. A
tile lists its rows, counted within the part, with ``span`` for padding. A row lists its sources.
A convolution cuts its sites in sorted order, and ``Order`` gives each one's row of the output.

Tensor cores take 16-bit operands, so a row's sum is split into terms, which all meet the weights.
Where that product is not finite, as when a term overflows, it is redone from the sum itself.
"""

from typing import TYPE_CHECKING, Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.ops._mending import doubts
from sparsetir.ops._options import Options
from sparsetir.script import tir as T

if TYPE_CHECKING:
    from sparsetir.ops._gms.settings import Settings


def gather_matmul_scatter(settings: "Settings") -> PrimFunc:
    options, idtype, size = settings.options, settings.idtype, getattr(T, settings.idtype)
    dtype, sums = options.dtype, options.accumulator
    c_in, c_out, blocks, outputs = settings.c_in, settings.c_out, settings.blocks, settings.outputs
    height, width, depth, strips = settings.height, settings.width, settings.depth, settings.strips
    is_atomic, is_ragged, is_weighted = settings.is_atomic, settings.is_ragged, settings.is_weighted
    on_cores, is_depthwise = settings.on_tensor_cores, settings.is_depthwise
    is_half, activation, finishes = options.is_half, settings.activation, settings.finishes
    packs = is_half or settings.weights != "rio" or outputs % width != 0
    operand, scope = dtype if on_cores else sums, "shared" if options.on_gpu else "local"
    tile_scope = "shared" if on_cores else "local"
    gathered = strips * width if is_depthwise else depth * blocks
    terms = settings.terms if on_cores else 1
    stored, in_order, result = settings.stored, settings.in_order, settings.result

    def weight(W: Any, r: Expr, b: Expr, k: Expr, o: Expr) -> Expr:
        """What lies past a block's channels is never used, or meets a gathered 0."""
        return W[settings.weight_at(r, b, k, o)]

    def place(Order: Any, row: Expr) -> Expr:
        return row if is_ragged else Order[row]

    def factor(W: Any, Packed: Any, r: Expr, b: Expr, s: Expr, k: Expr, n: Expr) -> Expr:
        return T.cast(Packed[r, b, s, k, n], sums) if packs else weight(W, r, b, k, s * width + n)

    def channel(b: Expr, k: Expr, o: Expr) -> Expr:
        return o if is_depthwise else b * depth + k

    def unsplit(k: Expr) -> Expr:
        return k % depth if terms > 1 else k

    def term(total: Expr, number: Expr) -> Expr:
        for earlier in range(terms - 1):
            total = T.Select(number > earlier, total - T.cast(T.cast(total, dtype), sums), total)
        return T.cast(total, dtype)

    def trusted(product: Expr) -> Expr:
        return (
            T.Select(doubts(product, sums) > 0, T.cast(0, sums), product) if terms > 1 else product
        )

    def finished(total: Expr) -> Expr:
        return T.cast(total if activation is None else activation(total, sums), result)

    @T.prim_func
    def gather_matmul_scatter(
        x: T.handle,
        w: T.handle,
        bias: T.handle,
        y: T.handle,
        values: T.handle,
        edges: T.handle,
        order: T.handle,
        tile_starts: T.handle,
        relations: T.handle,
        rows: T.handle,
        source_starts: T.handle,
        sources: T.handle,
        n_in: size,
        n_out: size,
        n_relations: size,
        n_tiles: size,
        n_sources: size,
        n_parts: size,
        span: size,
    ) -> None:
        T.func_attr({"distinct": ["Order"]})
        Part = T.dense_fixed(1 if is_atomic else n_parts, idtype)
        Tile = (
            T.sparse_fixed(Part, (n_relations, n_tiles), relations, idtype)
            if is_atomic
            else T.sparse_variable(Part, (n_relations, n_tiles), (tile_starts, relations), idtype)
        )
        Row = T.sparse_fixed(Tile, (span + 1, height), rows, idtype)
        Source = (
            T.sparse_variable(Row, (n_in, n_sources), (source_starts, sources), idtype)
            if is_ragged
            else T.sparse_fixed(Row, (n_in, 1), sources, idtype)
        )
        Input = T.dense_fixed(n_in, idtype)
        Output = T.dense_fixed(n_out, idtype)
        Owned = T.dense_fixed(span, idtype)
        Edge = T.dense_fixed(n_sources, idtype)
        Relation = T.dense_fixed(n_relations, idtype)
        In = T.dense_fixed(c_in)
        Out = T.dense_fixed(c_out)
        StoredIn = T.dense_fixed(stored[0])
        StoredOut = T.dense_fixed(stored[1])
        Gathered = T.dense_fixed(gathered)
        Block = T.dense_fixed(blocks)
        Strip = T.dense_fixed(strips)
        Depth = T.dense_fixed(terms * depth)
        Split = T.dense_fixed(terms * gathered)
        Lane = T.dense_fixed(width)

        X = T.match_sparse_buffer(x, (Input, In), dtype)
        W = T.match_sparse_buffer(w, in_order(Relation, StoredIn, StoredOut), dtype)
        Bias = T.match_sparse_buffer(bias, (Out,), dtype)
        Y = T.match_sparse_buffer(y, (Output, Out), result)
        Values = T.match_sparse_buffer(values, (Edge,), dtype) if is_weighted else X
        Edges = (
            T.match_sparse_buffer(edges, (Part, Tile, Row, Source), idtype) if is_weighted else X
        )
        Order = (
            X if is_ragged else T.match_sparse_buffer(order, (Output,), idtype, default_value=-1)
        )
        Packed = T.alloc_sparse_buffer((Relation, Block, Strip, Depth, Lane), operand)
        Totals = T.alloc_sparse_buffer((Output, Out), sums) if result != sums else Y
        Sums = T.alloc_sparse_buffer((Part, Tile, Row, Gathered), sums, scope)
        Left = T.alloc_sparse_buffer((Part, Tile, Row, Split), dtype, scope) if on_cores else Sums
        Products = T.alloc_sparse_buffer((Part, Tile, Block, Strip, Row, Lane), sums, tile_scope)

        if packs:
            with T.sp_iter([Relation, Block, Strip, Depth, Lane], "SSSSS", "pack") as [
                r,
                b,
                s,
                k,
                n,
            ]:
                Packed[r, b, s, k, n] = T.cast(weight(W, r, b, unsplit(k), s * width + n), operand)
        if is_atomic:
            with T.sp_iter([Output, Out], "SS", "start") as [i, o]:
                Totals[i, o] = T.cast(Bias[o], sums)
        with T.sp_iter([Part], "S", "part") as [p]:
            if not is_atomic:
                with T.sp_iter([Owned, Out], "SS", "start") as [i, o]:
                    Totals[place(Order, p * span + i), o] = T.cast(Bias[o], sums)
            with T.sp_iter([Tile], "S", "tile") as [r]:
                with T.sp_iter([Row, Source, Gathered], "SRS", "gather") as [i, j, c]:
                    with T.init():
                        Sums[p, r, i, c] = 0.0
                    if is_weighted:
                        Sums[p, r, i, c] += T.cast(Values[Edges[p, r, i, j]], sums) * T.cast(
                            X[j, c], sums
                        )
                    else:
                        Sums[p, r, i, c] += T.cast(X[j, c], sums)
                if on_cores:
                    with T.sp_iter([Row, Split], "SS", "round") as [i, c]:
                        Left[p, r, i, c] = term(Sums[p, r, i, unsplit(c)], c // depth)
                with T.sp_iter([Block, Strip], "SS", "strip") as [b, s]:
                    with T.sp_iter([Depth, Row, Lane], "RSS", "matmul") as [k, i, n]:
                        with T.init():
                            Products[p, r, b, s, i, n] = 0.0
                        Products[p, r, b, s, i, n] += T.cast(
                            Left[p, r, i, channel(b, k, s * width + n)], sums
                        ) * factor(W, Packed, r, b, s, k, n)
                    with T.sp_iter([Row, Lane], "SS", "scatter") as [i, n]:
                        if i < span and s * width + n < outputs:
                            Totals[place(Order, p * span + i), b * outputs + s * width + n] += (
                                trusted(Products[p, r, b, s, i, n])
                            )
                    if terms > 1:
                        with T.sp_iter([Row, Lane], "SS", "mend") as [i, n]:
                            if i < span:
                                for k in T.serial(c_in * doubts(Products[p, r, b, s, i, n], sums)):
                                    Totals[i, s * width + n] += Sums[p, r, i, k] * T.cast(
                                        weight(W, r, b, k, s * width + n), sums
                                    )
            if finishes and not is_atomic:
                with T.sp_iter([Owned, Out], "SS", "finish") as [i, o]:
                    Y[place(Order, p * span + i), o] = finished(
                        Totals[place(Order, p * span + i), o]
                    )
        if finishes and is_atomic:
            with T.sp_iter([Output, Out], "SS", "finish") as [i, o]:
                Y[i, o] = finished(Totals[i, o])

    return gather_matmul_scatter


def edge_products(channels: int, options: Options, idtype: str) -> PrimFunc:
    """The gradient of the values. Its rows are not yet rounded to 16 bits."""
    size, dtype, sums = getattr(T, idtype), options.dtype, options.accumulator

    @T.prim_func
    def edge_products(
        rows: T.handle,
        x: T.handle,
        out: T.handle,
        row_of: T.handle,
        source_of: T.handle,
        n_rows: size,
        nodes: size,
        edges: size,
    ) -> None:
        Row = T.dense_fixed(n_rows, idtype)
        Node = T.dense_fixed(nodes, idtype)
        Edge = T.dense_fixed(edges, idtype)
        Channel = T.dense_fixed(channels)
        Rows = T.match_sparse_buffer(rows, (Row, Channel), sums)
        X = T.match_sparse_buffer(x, (Node, Channel), dtype)
        Out = T.match_sparse_buffer(out, (Edge,), dtype)
        RowOf = T.match_sparse_buffer(row_of, (Edge,), idtype)
        SourceOf = T.match_sparse_buffer(source_of, (Edge,), idtype)
        with T.sp_iter([Edge], "S", "edge") as [e]:
            Total = T.alloc_buffer((1,), sums, scope="local")
            Total[0] = 0.0
            with T.sp_iter([Channel], "R", "product") as [c]:
                Total[0] += Rows[RowOf[e], c] * T.cast(X[SourceOf[e], c], sums)
            Out[e] = T.cast(Total[0], dtype)

    return edge_products
