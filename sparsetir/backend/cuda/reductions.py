"""Reductions whose loop is bound to the threads of a block."""

from collections.abc import Callable

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.analysis.accesses import allocated_in, is_atomic, made_atomic, outputs_of
from sparsetir.backend.cuda.threads import LANE, THREAD_TAGS, Threads
from sparsetir.backend.loops.registers import fixed_updates
from sparsetir.transform.reduction import Update, as_update

SHUFFLE = "__shfl_xor_sync"


def reduces_across_threads(loop: Stmt, buffer: Var) -> bool:
    return nodes.thread_of(loop) in THREAD_TAGS and bool(fixed_updates(loop, buffer))


def reduce_across_threads(nest: Stmt, threads: Threads) -> Stmt:
    """Each thread sums its own share, for as long as the element stays the same."""
    while (found := _innermost_reduction(nest, [], threads)) is not None:
        path, buffer = found
        region = path[-1]
        for stmt in reversed(path[:-1]):
            is_boundary = nodes.thread_of(stmt) or buffer in allocated_in(stmt)
            if is_boundary or not fixed_updates(stmt, buffer):
                break
            region = stmt if isinstance(stmt, tirx.For) else region
        nest = rewrite.replace(nest, region, _with_partials(region, path[-1], buffer, threads))
    return nest


def _innermost_reduction(
    stmt: Stmt, above: list[Stmt], threads: Threads
) -> tuple[list[Stmt], Var] | None:
    for child in rewrite.substatements(stmt):
        if (found := _innermost_reduction(child, [*above, stmt], threads)) is not None:
            return found
    if nodes.thread_of(stmt) and nodes.as_int(stmt.extent) != 1:
        for buffer in sorted(outputs_of(stmt), key=lambda buffer: buffer.name):
            is_done = nodes.thread_of(stmt) in threads.uniform[buffer]
            if not is_done and reduces_across_threads(stmt, buffer):
                return [*above, stmt], buffer
    return None


def _with_partials(region: Stmt, loop: Stmt, buffer: Var, threads: Threads) -> Stmt:
    update, tag = fixed_updates(region, buffer)[0], nodes.thread_of(loop) or ""
    dtype, count = nodes.dtype_of(buffer), threads.count(tag)
    shuffles = tag == LANE and threads.has_lane_groups and nodes.itemsize(dtype) >= 4
    name = f"{buffer.name}_lane" if shuffles else f"{buffer.name}_shares"
    partial = nodes.new_buffer(name, [1 if shuffles else count], dtype, "local")

    def on_all(body: Callable[[Expr], Stmt]) -> Stmt:
        return nodes.new_loop("thread", count, lambda t: body(0 if shuffles else t), thread=tag)

    def join(share: Expr) -> Stmt:
        value = nodes.load(partial, [share])
        store = update.applied_to(buffer, list(update.indices), value)
        is_shared = rewrite.path_to(
            region, lambda s: is_atomic(s) and s.body.buffer.same_as(buffer)
        )
        # Where nothing was added, the subscript may not be valid.
        is_changed = tirx.Not(tirx.EQ(value, update.identity()))
        return nodes.guarded([is_changed], made_atomic(store) if is_shared else store)

    parts = [
        tirx.AllocBuffer(partial),
        on_all(lambda t: nodes.store(partial, [t], update.identity())),
        _redirected(region, buffer, partial, None if shuffles else tag, nodes.integer(0)),
    ]
    if not shuffles:
        return nodes.sequence([*parts, nodes.new_loop("share", count, join)])
    # After the shuffles, every lane holds the total.
    threads.uniform[partial].add(LANE)
    steps = [_shuffle(update, partial, count >> k, threads) for k in range(1, count.bit_length())]
    return nodes.sequence([*parts, on_all(lambda _: nodes.sequence(steps)), join(nodes.integer(0))])


def _redirected(stmt: Stmt, buffer: Var, partial: Var, tag: str | None, share: Expr) -> Stmt:
    update = as_update(stmt.body if is_atomic(stmt) else stmt)
    if update is not None and update.buffer.same_as(buffer):
        return update.applied_to(partial, [share])
    if tag is not None and nodes.thread_of(stmt) == tag:
        share = stmt.loop_var
    return rewrite.map_substatements(stmt, lambda s: _redirected(s, buffer, partial, tag, share))


def _shuffle(update: Update, partial: Var, distance: int, threads: Threads) -> Stmt:
    own, dtype = nodes.load(partial, [0]), nodes.dtype_of(partial)
    other = tirx.call_extern(
        dtype, SHUFFLE, threads.lane_mask(), own, distance, threads.count(LANE)
    )
    return nodes.store(partial, [0], update.combine(own, other))
