"""Keeps the extents of loops and regions as they are written.

TVM prints a span as ``start`` and ``start + extent``, and its parser simplifies the difference.
What comes back has the same value but often another form, so it is not an equal function.
"""

from collections.abc import Mapping
from typing import Any

from tvm import ir, tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Block, Expr, Stmt, Var
from sparsetir._tvm.operators import RING
from sparsetir._tvm.parsing import Parser, doc
from sparsetir.script import arithmetic, state

_LOOPS = ("range", "serial", "parallel", "vectorized", "unroll", "thread_binding")
_POLYNOMIAL = (*RING, nodes.Load, Var, tirx.IntImm, int)


def _written_extent(start: Any, stop: Any) -> Expr | None:
    if not nodes.is_scalar(stop):
        return None
    if nodes.as_int(start) == 0:
        return stop
    is_sum = isinstance(stop, tirx.Add) and nodes.same_index(stop.a, nodes.integer(start))
    return stop.b if is_sum else None


def simplifiable(end: Any) -> Any:
    """An end of a span, or where TVM's simplifier would raise on it, a variable in its place."""
    if not nodes.is_scalar(end) or _is_polynomial(end) or prover.can_simplify(end):
        return end
    stand_in = Var("end", end.ty)
    state.current().stand_ins[stand_in] = end
    return stand_in


def loop_extent(parser: Parser, callee: str | None, call: Any) -> Expr | None:
    """The extent of ``for _ in call``, where the text shows one."""
    if callee not in _LOOPS or any(isinstance(arg, doc.Starred) for arg in call.args):
        return None
    ends = [parser.eval_expr(arg) for arg in call.args[:2]]
    ends = [end for end in ends if not isinstance(end, str)]
    if not ends:
        return None
    start, stop = [0, *ends][-2:]
    if (written := _written_extent(start, stop)) is not None:
        return written
    # TVM would simplify the difference as if nothing wrapped.
    return None if _is_polynomial([start, stop]) else arithmetic.apply(tirx.Sub, stop, start)


def _is_polynomial(root: Any) -> bool:
    return all(isinstance(node, _POLYNOMIAL) for node in rewrite.walk(root))


def restore_loops(body: Stmt, extents: Mapping[Var, Expr]) -> Stmt:
    def restore(loop: Stmt) -> Stmt:
        if loop.step is not None and not nodes.has_stride(loop):
            loop = nodes.with_loop(loop, step=None)
        if (written := extents.get(loop.loop_var)) is None:
            return loop
        # An extent that turned out constant is worth more, to vectorize and unroll.
        is_sure = _is_polynomial(written) or not rewrite.read_buffers(written)
        if (nodes.as_int(loop.extent) is not None and is_sure) or nodes.same(written, loop.extent):
            return loop
        body = rewrite.transform(loop.body, Block, lambda block: _remapped(block, loop, written))
        return nodes.with_loop(loop, extent=written, body=body)

    return rewrite.transform(body, tirx.For, restore)


def _remapped(block: Block, loop: Stmt, extent: Expr) -> Block:
    """``T.axis.remap`` gives a variable the very extent of its loop."""
    if not any(it.dom.extent.same_as(loop.extent) for it in block.iter_vars):
        return block
    span = ir.Range.from_min_extent(loop.min, nodes.cast(extent, nodes.dtype_of(loop.min)))
    iter_vars = [
        tirx.IterVar(span, it.var, it.iter_type) if it.dom.extent.same_as(loop.extent) else it
        for it in block.iter_vars
    ]
    return nodes.with_block(block, iter_vars=iter_vars)


def region(parser: Parser, node: Any) -> Any:
    """The value of a subscript in ``T.reads`` or ``T.writes``."""
    parsed = parser.eval_expr(node)
    if not isinstance(parsed, ir.TensorRegion):
        return parsed
    spans = [(span.min, span.extent) for span in parsed.region]
    for dim, index in enumerate(getattr(node.slice, "elts", [node.slice])):
        if isinstance(index, doc.Slice) and index.lower and index.upper:
            extent = _written_extent(parser.eval_expr(index.lower), parser.eval_expr(index.upper))
            if extent is not None:
                spans[dim] = (spans[dim][0], extent)
    return nodes.region(parsed.source, spans)
