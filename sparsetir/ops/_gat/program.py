"""Graph attention and its backward pass in the language.

An edge from ``j`` to ``i`` scores ``leaky_relu(Src[j] + Dst[i] + Bias[e])`` in each head. No score
is kept: a row's peak and total give any of its shares again. The kernels walk segments, which are
whole rows or parts of long ones. A segment's owner is its row.
"""

from typing import TYPE_CHECKING, Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.nodes import Expr
from sparsetir.script import tir as T

if TYPE_CHECKING:
    from sparsetir.ops._gat.kernels import Settings

# What the backward pass reads of a row, side by side so that an edge costs one gather.
FACTS = _DST, _PEAK, _SCALE, _MEAN = range(4)


class _Formulas:
    """What the kernels share. A per-edge array that is switched off is empty, and not read."""

    def __init__(self, settings: "Settings") -> None:
        self.settings, self.sums = settings, settings.options.accumulator

    def raw(self, ends: Expr, Bias: Any, e: Expr, h: Expr) -> Expr:
        return ends + Bias[e, h] if self.settings.has_bias else ends

    def leaky(self, raw: Expr, value: Expr, slope: Expr) -> Expr:
        return T.Select(raw > T.cast(0, self.sums), value, value * slope)

    def kept(self, value: Expr, Keep: Any, e: Expr, h: Expr) -> Expr:
        return value * Keep[e, h] if self.settings.has_dropout else value

    def shown(self, value: Expr, GradWeights: Any, e: Expr, h: Expr) -> Expr:
        return value + GradWeights[e, h] if self.settings.shows_weights else value

    def scale(self, total: Expr) -> Expr:
        """The peak's own term is 1, so only a row with no finite score has less."""
        return T.cast(1, self.sums) / T.max(total, T.cast(1, self.sums))


def forward(settings: "Settings") -> PrimFunc:
    heads, channels, group, idtype, dtype, sums = settings.constants
    size, real, f = getattr(T, idtype), getattr(T, sums), _Formulas(settings)

    @T.prim_func
    def gat(
        x: T.handle,
        src: T.handle,
        dst: T.handle,
        bias: T.handle,
        keep: T.handle,
        y: T.handle,
        peaks: T.handle,
        totals: T.handle,
        indptr: T.handle,
        indices: T.handle,
        places: T.handle,
        owners: T.handle,
        segments: size,
        rows: size,
        cols: size,
        nnz: size,
        edges: size,
        slope: real,
    ) -> None:
        Segment = T.dense_fixed(segments, idtype)
        Owner = T.sparse_fixed(Segment, (rows, 1), owners, idtype)
        Nbr = T.sparse_variable(Segment, (cols, nnz), (indptr, indices), idtype, sorted=False)
        Place = T.sparse_fixed(Nbr, (edges, 1), places, idtype)
        Row = T.dense_fixed(rows, idtype)
        Col = T.dense_fixed(cols, idtype)
        Head = T.dense_fixed(heads)
        Group = T.dense_fixed(heads // group)
        Member = T.dense_fixed(group)
        Channel = T.dense_fixed(channels)
        X = T.match_sparse_buffer(x, (Col, Head, Channel), dtype)
        Src = T.match_sparse_buffer(src, (Col, Head), sums)
        Dst = T.match_sparse_buffer(dst, (Row, Head), sums)
        Biased = T.dense_fixed(edges if settings.has_bias else 0, idtype)
        Bias = T.match_sparse_buffer(bias, (Biased, Head), sums)
        Dropped = T.dense_fixed(edges if settings.has_dropout else 0, idtype)
        Keep = T.match_sparse_buffer(keep, (Dropped, Head), sums)
        Y = T.match_sparse_buffer(y, (Segment, Head, Channel), dtype)
        Peaks = T.match_sparse_buffer(peaks, (Segment, Head), sums)
        Totals = T.match_sparse_buffer(totals, (Segment, Head), sums)
        with T.sp_iter([Segment, Group], "SS", "task") as [s, g]:
            Mix = T.alloc_buffer((group, channels), sums, scope="local")
            Own = T.alloc_buffer((group,), sums, scope="local")
            Peak = T.alloc_buffer((group,), sums, scope="local")
            Total = T.alloc_buffer((group,), sums, scope="local")
            Share = T.alloc_buffer((group,), sums, scope="local")
            with T.sp_iter([Owner, Member], "RS", "start") as [i, m]:
                Own[m] = Dst[i, g * group + m]
                Peak[m] = T.min_value(sums)
                Total[m] = 0.0
            with T.sp_iter([Member, Channel], "SS", "clear") as [m, c]:
                Mix[m, c] = 0.0
            with T.sp_iter([Nbr, Place], "RR", "scan") as [j, e]:
                with T.sp_iter([Member], "S", "peak") as [m]:
                    Share[m] = f.raw(Src[j, g * group + m] + Own[m], Bias, e, g * group + m)
                    Peak[m] = T.max(Peak[m], f.leaky(Share[m], Share[m], slope))
            with T.sp_iter([Nbr, Place], "RR", "edge") as [j, e]:
                with T.sp_iter([Member], "S", "share") as [m]:
                    Share[m] = f.raw(Src[j, g * group + m] + Own[m], Bias, e, g * group + m)
                    Share[m] = T.exp(f.leaky(Share[m], Share[m], slope) - Peak[m])
                    Total[m] += Share[m]
                    Share[m] = f.kept(Share[m], Keep, e, g * group + m)
                with T.sp_iter([Member, Channel], "SS", "mix") as [m, c]:
                    Mix[m, c] += Share[m] * T.cast(X[j, g * group + m, c], sums)
            with T.sp_iter([Member], "S", "record") as [m]:
                Peaks[s, g * group + m] = Peak[m]
                Totals[s, g * group + m] = Total[m]
                Share[m] = f.scale(Total[m])
            with T.sp_iter([Member, Channel], "SS", "finish") as [m, c]:
                Y[s, g * group + m, c] = T.cast(Mix[m, c] * Share[m], dtype)

    return gat


def merge(settings: "Settings") -> PrimFunc:
    """Joins the parts of each long row, each of which took a softmax of its own."""
    heads, channels, _, idtype, dtype, sums = settings.constants
    size, f = getattr(T, idtype), _Formulas(settings)

    @T.prim_func
    def gat_merge(
        part_y: T.handle,
        part_peaks: T.handle,
        part_totals: T.handle,
        y: T.handle,
        peaks: T.handle,
        totals: T.handle,
        hubs: T.handle,
        indptr: T.handle,
        indices: T.handle,
        n_hubs: size,
        rows: size,
        parts: size,
    ) -> None:
        T.func_attr({"distinct": ["hubs"]})
        Hub = T.dense_fixed(n_hubs, idtype)
        Piece = T.sparse_variable(Hub, (parts, parts), (indptr, indices), idtype)
        Part = T.dense_fixed(parts, idtype)
        Row = T.dense_fixed(rows, idtype)
        Head = T.dense_fixed(heads)
        Channel = T.dense_fixed(channels)
        Hubs = T.match_sparse_buffer(hubs, (Hub,), idtype)
        PartY = T.match_sparse_buffer(part_y, (Part, Head, Channel), dtype)
        PartPeaks = T.match_sparse_buffer(part_peaks, (Part, Head), sums)
        PartTotals = T.match_sparse_buffer(part_totals, (Part, Head), sums)
        Y = T.match_sparse_buffer(y, (Row, Head, Channel), dtype)
        Peaks = T.match_sparse_buffer(peaks, (Row, Head), sums)
        Totals = T.match_sparse_buffer(totals, (Row, Head), sums)
        with T.sp_iter([Hub, Head], "SS", "join") as [u, h]:
            Peak = T.alloc_buffer((1,), sums, scope="local")
            Total = T.alloc_buffer((1,), sums, scope="local")
            Peak[0] = T.min_value(sums)
            Total[0] = 0.0
            with T.sp_iter([Piece], "R", "peak") as [p]:
                Peak[0] = T.max(Peak[0], PartPeaks[p, h])
            with T.sp_iter([Piece], "R", "total") as [p]:
                Total[0] += PartTotals[p, h] * T.exp(PartPeaks[p, h] - Peak[0])
            Peaks[Hubs[u], h] = Peak[0]
            Totals[Hubs[u], h] = Total[0]
        with T.sp_iter([Hub, Head, Channel], "SSS", "blend") as [u, h, c]:
            Mix = T.alloc_buffer((1,), sums, scope="local")
            Mix[0] = 0.0
            with T.sp_iter([Piece], "R", "mix") as [p]:
                Mix[0] += (
                    PartTotals[p, h]
                    * T.exp(PartPeaks[p, h] - Peaks[Hubs[u], h])
                    * T.cast(PartY[p, h, c], sums)
                )
            Y[Hubs[u], h, c] = T.cast(Mix[0] * f.scale(Totals[Hubs[u], h]), dtype)

    return gat_merge


def weights(settings: "Settings") -> PrimFunc:
    """An edge whose ends are -1 is not in the graph, and gets 0."""
    heads, _, _, idtype, _, sums = settings.constants
    size, real, f = getattr(T, idtype), getattr(T, sums), _Formulas(settings)

    @T.prim_func
    def gat_weights(
        src: T.handle,
        dst: T.handle,
        bias: T.handle,
        keep: T.handle,
        peaks: T.handle,
        totals: T.handle,
        weights: T.handle,
        sources: T.handle,
        targets: T.handle,
        rows: size,
        cols: size,
        edges: size,
        slope: real,
    ) -> None:
        Row = T.dense_fixed(rows, idtype)
        Col = T.dense_fixed(cols, idtype)
        Edge = T.dense_fixed(edges, idtype)
        Head = T.dense_fixed(heads)
        Sources = T.match_sparse_buffer(sources, (Edge,), idtype)
        Targets = T.match_sparse_buffer(targets, (Edge,), idtype)
        Src = T.match_sparse_buffer(src, (Col, Head), sums)
        Dst = T.match_sparse_buffer(dst, (Row, Head), sums)
        Biased = T.dense_fixed(edges if settings.has_bias else 0, idtype)
        Bias = T.match_sparse_buffer(bias, (Biased, Head), sums)
        Dropped = T.dense_fixed(edges if settings.has_dropout else 0, idtype)
        Keep = T.match_sparse_buffer(keep, (Dropped, Head), sums)
        Peaks = T.match_sparse_buffer(peaks, (Row, Head), sums)
        Totals = T.match_sparse_buffer(totals, (Row, Head), sums)
        Weights = T.match_sparse_buffer(weights, (Edge, Head), sums)
        with T.sp_iter([Edge, Head], "SS", "weigh") as [e, h]:
            Share = T.alloc_buffer((1,), sums, scope="local")
            Share[0] = f.raw(Src[Sources[e], h] + Dst[Targets[e], h], Bias, e, h)
            Share[0] = T.exp(f.leaky(Share[0], Share[0], slope) - Peaks[Targets[e], h])
            Share[0] = f.kept(Share[0] * f.scale(Totals[Targets[e], h]), Keep, e, h)
            Weights[e, h] = T.Select(Targets[e] < 0, T.cast(0, sums), Share[0])

    return gat_weights


def facts(settings: "Settings") -> PrimFunc:
    """A row's mean is that of its shares' gradients, weighted by the shares."""
    heads, channels, _, idtype, dtype, sums = settings.constants
    size, f = getattr(T, idtype), _Formulas(settings)

    @T.prim_func
    def gat_facts(
        grad: T.handle,
        y: T.handle,
        dst: T.handle,
        peaks: T.handle,
        totals: T.handle,
        shown: T.handle,
        facts: T.handle,
        rows: size,
    ) -> None:
        Row = T.dense_fixed(rows, idtype)
        Head = T.dense_fixed(heads)
        Channel = T.dense_fixed(channels)
        Fact = T.dense_fixed(len(FACTS))
        Grad = T.match_sparse_buffer(grad, (Row, Head, Channel), dtype)
        Y = T.match_sparse_buffer(y, (Row, Head, Channel), dtype)
        Dst = T.match_sparse_buffer(dst, (Row, Head), sums)
        Peaks = T.match_sparse_buffer(peaks, (Row, Head), sums)
        Totals = T.match_sparse_buffer(totals, (Row, Head), sums)
        Shown = T.match_sparse_buffer(shown, (Row, Head), sums)
        Facts = T.match_sparse_buffer(facts, (Row, Fact, Head), sums)
        with T.sp_iter([Row, Head], "SS", "task") as [i, h]:
            Dot = T.alloc_buffer((1,), sums, scope="local")
            Dot[0] = 0.0
            with T.sp_iter([Channel], "R", "dot") as [c]:
                Dot[0] += T.cast(Grad[i, h, c], sums) * T.cast(Y[i, h, c], sums)
            Found = T.alloc_buffer((len(FACTS),), sums, scope="local")
            Found[_DST] = Dst[i, h]
            Found[_PEAK] = Peaks[i, h]
            Found[_SCALE] = f.scale(Totals[i, h])
            Found[_MEAN] = f.shown(Dot[0], Shown, i, h)
            with T.sp_iter([Fact], "S", "record") as [k]:
                Facts[i, k, h] = Found[k]

    return gat_facts


def backward(settings: "Settings") -> PrimFunc:
    """Walks the transposed graph, so that a source's gradients are sums in registers."""
    heads, channels, group, idtype, dtype, sums = settings.constants
    size, real, f = getattr(T, idtype), getattr(T, sums), _Formulas(settings)

    @T.prim_func
    def gat_backward(
        grad: T.handle,
        grad_weights: T.handle,
        x: T.handle,
        src: T.handle,
        facts: T.handle,
        bias: T.handle,
        keep: T.handle,
        grad_x: T.handle,
        grad_src: T.handle,
        grad_bias: T.handle,
        indptr: T.handle,
        indices: T.handle,
        places: T.handle,
        owners: T.handle,
        segments: size,
        rows: size,
        cols: size,
        nnz: size,
        edges: size,
        slope: real,
    ) -> None:
        T.func_attr({"distinct": ["places"]})
        Segment = T.dense_fixed(segments, idtype)
        Owner = T.sparse_fixed(Segment, (cols, 1), owners, idtype)
        Nbr = T.sparse_variable(Segment, (rows, nnz), (indptr, indices), idtype, sorted=False)
        Place = T.sparse_fixed(Nbr, (edges, 1), places, idtype)
        Row = T.dense_fixed(rows, idtype)
        Col = T.dense_fixed(cols, idtype)
        Edge = T.dense_fixed(edges, idtype)
        Head = T.dense_fixed(heads)
        Group = T.dense_fixed(heads // group)
        Member = T.dense_fixed(group)
        Channel = T.dense_fixed(channels)
        Fact = T.dense_fixed(len(FACTS))
        Grad = T.match_sparse_buffer(grad, (Row, Head, Channel), dtype)
        Shown = T.dense_fixed(edges if settings.shows_weights else 0, idtype)
        GradWeights = T.match_sparse_buffer(grad_weights, (Shown, Head), sums)
        X = T.match_sparse_buffer(x, (Col, Head, Channel), dtype)
        Src = T.match_sparse_buffer(src, (Col, Head), sums)
        Facts = T.match_sparse_buffer(facts, (Row, Fact, Head), sums)
        Biased = T.dense_fixed(edges if settings.has_bias else 0, idtype)
        Bias = T.match_sparse_buffer(bias, (Biased, Head), sums)
        Dropped = T.dense_fixed(edges if settings.has_dropout else 0, idtype)
        Keep = T.match_sparse_buffer(keep, (Dropped, Head), sums)
        GradX = T.match_sparse_buffer(grad_x, (Segment, Head, Channel), dtype)
        GradSrc = T.match_sparse_buffer(grad_src, (Segment, Head), sums)
        GradBias = T.match_sparse_buffer(grad_bias, (Edge, Head), sums)
        with T.sp_iter([Segment, Group], "SS", "task") as [s, g]:
            Mix = T.alloc_buffer((group, channels), sums, scope="local")
            Features = T.alloc_buffer((group, channels), sums, scope="local")
            Own = T.alloc_buffer((group,), sums, scope="local")
            Total = T.alloc_buffer((group,), sums, scope="local")
            with T.sp_iter([Owner, Member], "RS", "start") as [j, m]:
                Own[m] = Src[j, g * group + m]
                Total[m] = 0.0
            with T.sp_iter([Owner, Member, Channel], "RSS", "clear") as [j, m, c]:
                Features[m, c] = T.cast(X[j, g * group + m, c], sums)
                Mix[m, c] = 0.0
            with T.sp_iter([Nbr, Place], "RR", "edge") as [i, e]:
                Raw = T.alloc_buffer((group,), sums, scope="local")
                Share = T.alloc_buffer((group,), sums, scope="local")
                Kept = T.alloc_buffer((group,), sums, scope="local")
                Dot = T.alloc_buffer((group,), sums, scope="local")
                Given = T.alloc_buffer((group, channels), dtype, scope="local")
                with T.sp_iter([Member, Channel], "SS", "load") as [m, c]:
                    Given[m, c] = Grad[i, g * group + m, c]
                with T.sp_iter([Member], "S", "share") as [m]:
                    Raw[m] = f.raw(Own[m] + Facts[i, _DST, g * group + m], Bias, e, g * group + m)
                    Share[m] = Facts[i, _SCALE, g * group + m] * T.exp(
                        f.leaky(Raw[m], Raw[m], slope) - Facts[i, _PEAK, g * group + m]
                    )
                    Kept[m] = f.kept(Share[m], Keep, e, g * group + m)
                    Dot[m] = 0.0
                with T.sp_iter([Member, Channel], "SS", "mix") as [m, c]:
                    Mix[m, c] += Kept[m] * T.cast(Given[m, c], sums)
                with T.sp_iter([Member, Channel], "SR", "dot") as [m, c]:
                    Dot[m] += Features[m, c] * T.cast(Given[m, c], sums)
                with T.sp_iter([Member], "S", "score") as [m]:
                    Dot[m] = (
                        Kept[m] * f.shown(Dot[m], GradWeights, e, g * group + m)
                        - Share[m] * Facts[i, _MEAN, g * group + m]
                    )
                    Dot[m] = f.leaky(Raw[m], Dot[m], slope)
                    Total[m] += Dot[m]
                    GradBias[e, g * group + m] = Dot[m]
            with T.sp_iter([Member], "S", "record") as [m]:
                GradSrc[s, g * group + m] = Total[m]
            with T.sp_iter([Member, Channel], "SS", "finish") as [m, c]:
                GradX[s, g * group + m, c] = T.cast(Mix[m, c], dtype)

    return gat_backward


def edge_sums(settings: "Settings", has_factors: bool) -> PrimFunc:
    heads, _, _, idtype, _, sums = settings.constants
    size = getattr(T, idtype)

    @T.prim_func
    def gat_edge_sums(
        values: T.handle,
        factors: T.handle,
        out: T.handle,
        indptr: T.handle,
        places: T.handle,
        segments: size,
        nnz: size,
        edges: size,
    ) -> None:
        Segment = T.dense_fixed(segments, idtype)
        Place = T.sparse_variable(Segment, (edges, nnz), (indptr, places), idtype, sorted=False)
        Edge = T.dense_fixed(edges, idtype)
        Head = T.dense_fixed(heads)
        Values = T.match_sparse_buffer(values, (Edge, Head), sums)
        Factors = T.match_sparse_buffer(factors, (Edge, Head), sums)
        Out = T.match_sparse_buffer(out, (Segment, Head), sums)
        with T.sp_iter([Segment, Place, Head], "SRS", "sum") as [s, e, h]:
            with T.init():
                Out[s, h] = 0.0
            Out[s, h] += Values[e, h] * Factors[e, h] if has_factors else Values[e, h]

    return gat_edge_sums


def fold(dtype: str, sums: str, idtype: str) -> PrimFunc:
    """Each long row gets the sum of its parts."""
    size = getattr(T, idtype)

    @T.prim_func
    def gat_fold(
        values: T.handle,
        out: T.handle,
        hubs: T.handle,
        indptr: T.handle,
        indices: T.handle,
        n_hubs: size,
        rows: size,
        parts: size,
        width: size,
    ) -> None:
        T.func_attr({"distinct": ["hubs"]})
        Hub = T.dense_fixed(n_hubs, idtype)
        Piece = T.sparse_variable(Hub, (parts, parts), (indptr, indices), idtype)
        Part = T.dense_fixed(parts, idtype)
        Row = T.dense_fixed(rows, idtype)
        Feat = T.dense_fixed(width, idtype)
        Hubs = T.match_sparse_buffer(hubs, (Hub,), idtype)
        Values = T.match_sparse_buffer(values, (Part, Feat), dtype)
        Out = T.match_sparse_buffer(out, (Row, Feat), dtype)
        with T.sp_iter([Hub, Feat], "SS", "fold") as [u, k]:
            Total = T.alloc_buffer((1,), sums, scope="local")
            Total[0] = 0.0
            with T.sp_iter([Piece], "R", "add") as [p]:
                Total[0] += T.cast(Values[p, k], sums)
            Out[Hubs[u], k] = T.cast(Total[0], dtype)

    return gat_fold
