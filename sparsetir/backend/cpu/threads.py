"""Chooses the loops that run on all cores."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import facts_inside
from sparsetir.analysis.independence import is_independent
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.fusing import body_at, fuse_loops, in_chunks
from sparsetir.errors import ScheduleError

# Below this many steps of an innermost loop, waking the threads costs more than they save.
_CHUNK = 4096


def without_gpu_threads(nest: Stmt) -> Stmt:
    """Serial order is the definition, so a schedule for the GPU runs here too."""
    for buffer in filter(nodes.is_buffer, rewrite.used_vars(nest)):
        if nodes.scope_of(buffer).startswith("wmma"):
            raise ScheduleError(f"{buffer.name} is a tensor core's fragment; build it for cuda")
    return rewrite.transform(
        nest, tirx.For, lambda s: nodes.with_kind(s, nodes.SERIAL) if nodes.thread_of(s) else s
    )


def on_threads(nest: Stmt, function: LoopFunction) -> Stmt:
    if any(loop.kind == nodes.PARALLEL for loop in rewrite.loops_in(nest)):
        return _outermost_only(nest, False)
    return _default(nest, Facts(), function)


def is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.For) and stmt.kind == nodes.PARALLEL


def one_after_another(loops: list[Stmt]) -> Stmt:
    """One parallel loop over the steps of several."""
    if len(loops) == 1:
        return loops[0]
    step, end, branches = nodes.Var("step", "int64"), nodes.integer(0, "int64"), []
    for loop in loops:
        body, end = (
            body_at(loop, step - end),
            end + nodes.in_int64(nodes.at_least_zero(loop.extent)),
        )
        branches.append((step < end, body))
    chain = None
    for test, body in reversed(branches):
        chain = nodes.guarded([test], body, chain)
    return nodes.loop(step, end, chain, nodes.PARALLEL)


def _outermost_only(stmt: Stmt, is_inside: bool) -> Stmt:
    starts = is_parallel(stmt)
    stmt = rewrite.map_substatements(stmt, lambda s: _outermost_only(s, is_inside or starts))
    return nodes.with_kind(stmt, nodes.SERIAL) if starts and is_inside else stmt


def _default(stmt: Stmt, facts: Facts, function: LoopFunction) -> Stmt:
    if isinstance(stmt, tirx.For):
        # Under a serial loop the threads wake many times, so each time needs more work.
        is_worthwhile = not facts.extents or _depth(stmt) > 2
        is_free = stmt.kind == nodes.SERIAL and is_worthwhile
        if is_free and is_independent(stmt, facts, function.guarantees):
            return _parallel(stmt, facts, function)
        if facts.extents:
            return stmt
    elif not isinstance(stmt, tirx.SeqStmt | tirx.IfThenElse):
        return stmt
    return rewrite.map_substatements(
        stmt, lambda child: _default(child, facts_inside(stmt, child, facts), function)
    )


def _depth(stmt: Stmt) -> int:
    return isinstance(stmt, tirx.For) + max(map(_depth, rewrite.substatements(stmt)), default=0)


def _parallel(loop: Stmt, facts: Facts, function: LoopFunction) -> Stmt:
    inner = loop.body
    if _depth(loop) == 1 and not rewrite.find(inner, tirx.While):

        def chunk(start: Expr) -> Stmt:
            steps = tirx.min(loop.extent - start, _CHUNK)
            return nodes.new_loop(loop.loop_var.name, steps, lambda k: body_at(loop, start + k))

        return nodes.with_kind(in_chunks(loop, _CHUNK, chunk), nodes.PARALLEL)
    # The outer loop may be short, as one over heads is.
    if (
        isinstance(inner, tirx.For)
        and inner.kind == nodes.SERIAL
        and _depth(inner) > 1
        and function.is_size(inner.extent)
        and is_independent(inner, facts_inside(loop, inner, facts), function.guarantees)
    ):
        loop = fuse_loops([loop, inner], inner.body)
    return nodes.with_kind(loop, nodes.PARALLEL)
