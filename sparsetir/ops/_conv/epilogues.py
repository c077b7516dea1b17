"""The dense kernels of a convolution's backward pass: its activation's and its bias's."""

from tvm.tirx import PrimFunc

from sparsetir.ops._activations import Activation
from sparsetir.ops._options import Options
from sparsetir.script import tir as T


def activate(activation: Activation, options: Options) -> PrimFunc:
    dtype, sums = options.dtype, options.accumulator

    @T.prim_func
    def activate(z: T.handle, y: T.handle, count: T.int64) -> None:
        Element = T.dense_fixed(count, "int64")
        Z = T.match_sparse_buffer(z, (Element,), dtype)
        Y = T.match_sparse_buffer(y, (Element,), dtype)
        with T.sp_iter([Element], "S", "activate") as [e]:
            Y[e] = T.cast(activation(T.cast(Z[e], sums), sums), dtype)

    return activate


def activation_gradient(activation: Activation, options: Options) -> PrimFunc:
    dtype, sums = options.dtype, options.accumulator

    @T.prim_func
    def activation_gradient(z: T.handle, dy: T.handle, dz: T.handle, count: T.int64) -> None:
        Element = T.dense_fixed(count, "int64")
        Z = T.match_sparse_buffer(z, (Element,), dtype)
        DY = T.match_sparse_buffer(dy, (Element,), dtype)
        DZ = T.match_sparse_buffer(dz, (Element,), dtype)
        with T.sp_iter([Element], "S", "gradient") as [e]:
            DZ[e] = T.cast(
                activation.backward(T.cast(Z[e], sums), T.cast(DY[e], sums), sums), dtype
            )

    return activation_gradient


def bias_gradient(channels: int, options: Options) -> PrimFunc:
    """Sums the rows in parts of ``span``, and then the parts."""
    dtype, sums = options.dtype, options.accumulator

    @T.prim_func
    def bias_gradient(
        dy: T.handle, dbias: T.handle, rows: T.int64, parts: T.int64, span: T.int64
    ) -> None:
        Row = T.dense_fixed(rows, "int64")
        Part = T.dense_fixed(parts, "int64")
        Owned = T.dense_fixed(span, "int64")
        Out = T.dense_fixed(channels)
        DY = T.match_sparse_buffer(dy, (Row, Out), dtype)
        DBias = T.match_sparse_buffer(dbias, (Out,), dtype)
        Partial = T.alloc_sparse_buffer((Part, Out), sums)
        with T.sp_iter([Part, Owned, Out], "SRS", "part") as [p, i, o]:
            with T.init():
                Partial[p, o] = 0.0
            Partial[p, o] += T.cast(DY[p * span + i, o], sums)
        Totals = T.alloc_sparse_buffer((Out,), sums) if options.is_half else DBias
        with T.sp_iter([Out, Part], "SR", "join") as [o, p]:
            with T.init():
                Totals[o] = 0.0
            Totals[o] += Partial[p, o]
        if options.is_half:
            with T.sp_iter([Out], "S", "finish") as [o]:
                DBias[o] = T.cast(Totals[o], dtype)

    return bias_gradient
