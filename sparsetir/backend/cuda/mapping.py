"""Says, for each statement and each thread axis, which threads run it.

Afterwards all loops over one axis share its variable. A statement outside them is in a loop of
one step, which stands for thread 0, unless every thread needs its result and can compute it.
"""

import math

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Realize, Stmt, Var
from sparsetir.analysis.accesses import allocated_in, outputs_of
from sparsetir.backend.cuda.cooperation import resolve_nesting
from sparsetir.backend.cuda.flow import inputs_of_writes
from sparsetir.backend.cuda.reductions import reduce_across_threads
from sparsetir.backend.cuda.threads import (
    BLOCK_TAGS,
    LANE,
    THREAD_TAGS,
    WARP,
    Threads,
    is_warp_intrinsic,
    spread,
    spreads_over,
)
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.tidy import can_fault
from sparsetir.errors import ScheduleError

_MOST_THREADS = 1024
_MOST_ALONG_Z = 64
# How many threads share a loop whose length is not known at the launch.
_WIDTHS = {LANE: WARP, "threadIdx.y": 4, "threadIdx.z": 2}
_WIDTHS |= {"blockIdx.x": 1024, "blockIdx.y": 16, "blockIdx.z": 4}


def map_to_threads(nest: Stmt, function: LoopFunction) -> tuple[Threads, Stmt]:
    _check_placement(nest)
    threads = Threads({}, {})
    nest = resolve_nesting(_with_launchable_extents(nest, function), threads)
    threads.extents = _launch_extents(nest)
    threads.variables = {tag: Var(tag.replace("Idx.", "_"), "int32") for tag in threads.extents}
    nest = reduce_across_threads(nest, threads)
    for tag in threads.plural:
        uniform = _uniform_buffers(nest, tag, threads)
        for buffer in uniform:
            threads.uniform[buffer].add(tag)
        nest = _on_first_thread(nest, tag, uniform)
    return threads, rewrite.transform(nest, tirx.For, lambda loop: _unified(loop, threads))


def _check_placement(stmt: Stmt, is_on_lanes: bool = False) -> None:
    tag = nodes.thread_of(stmt)
    if tag is not None and tag not in _WIDTHS:
        raise ScheduleError(f"{tag!r} is no thread axis; choose from {', '.join(_WIDTHS)}")
    if is_on_lanes and is_warp_intrinsic(stmt):
        raise ScheduleError(
            f"a whole warp runs {stmt.block.name_hint}, so it cannot be under a loop that is "
            "bound to threadIdx.x"
        )
    is_changing = isinstance(stmt, tirx.IfThenElse) and (
        rewrite.read_buffers(stmt.condition) & rewrite.written_buffers(stmt)
    )
    if (is_changing or isinstance(stmt, tirx.While)) and any(
        spreads_over(stmt, t) for t in _WIDTHS
    ):
        raise ScheduleError(
            f"a loop is bound to threads under the condition {stmt.condition}, which they change; "
            "keep that loop serial"
        )
    for child in rewrite.substatements(stmt):
        _check_placement(child, is_on_lanes or tag == LANE)


def _with_launchable_extents(nest: Stmt, function: LoopFunction) -> Stmt:
    widths: dict[str | None, int] = {LANE: WARP} if rewrite.path_to(nest, is_warp_intrinsic) else {}
    for loop in rewrite.loops_in(nest):
        tag, count = nodes.thread_of(loop), nodes.as_int(loop.extent)
        if tag in THREAD_TAGS and count is not None:
            widths[tag] = max(widths.get(tag, 1), count)

    def launchable(loop: Stmt) -> Stmt:
        tag = nodes.thread_of(loop)
        is_known = function.is_size(loop.extent) and not can_fault(loop.extent)
        if tag is None or nodes.as_int(loop.extent) is not None or (tag in BLOCK_TAGS and is_known):
            return loop
        return spread(loop, tag, widths.get(tag, _WIDTHS[tag]))

    return rewrite.transform(nest, tirx.For, launchable)


def _launch_extents(nest: Stmt) -> dict[str, Expr]:
    extents: dict[str, Expr] = {}
    for loop in rewrite.loops_in(nest):
        if (tag := nodes.thread_of(loop)) is not None:
            known = extents.setdefault(tag, loop.extent)
            extents[tag] = (
                known if nodes.same_index(known, loop.extent) else tirx.max(known, loop.extent)
            )
    if rewrite.path_to(nest, is_warp_intrinsic):
        if int(extents.get(LANE, WARP)) > WARP:
            raise ScheduleError(
                f"tensor cores need {WARP} threads along {LANE}, not {extents[LANE]}"
            )
        extents[LANE] = nodes.integer(WARP)
    extents.setdefault(LANE, nodes.integer(1))
    counts = [int(extents.get(tag, 1)) for tag in THREAD_TAGS]
    if math.prod(counts) > _MOST_THREADS or counts[2] > _MOST_ALONG_Z:
        raise ScheduleError(
            f"a block would have {' x '.join(map(str, counts))} threads, but a GPU allows "
            f"{_MOST_THREADS} in all and {_MOST_ALONG_Z} along z; split the bound loops"
        )
    return {tag: extents[tag] for tag in (*BLOCK_TAGS, *THREAD_TAGS) if tag in extents}


def _uniform_buffers(nest: Stmt, tag: str, threads: Threads) -> set[Var]:
    """The local buffers that are computed from nothing that differs along ``tag``."""
    given = {buffer for buffer, tags in threads.uniform.items() if tag in tags}
    written, inputs = rewrite.written_buffers(nest), inputs_of_writes(nest)
    uniform = {b for b in allocated_in(nest) if nodes.scope_of(b) in ("local", "global")}
    for stmt in rewrite.find_statements(
        nest, lambda s: nodes.thread_of(s) == tag or isinstance(s, Realize)
    ):
        uniform -= rewrite.written_buffers(stmt)
    while True:
        fixed = uniform | given
        lost = {buffer for buffer in uniform if (inputs.get(buffer, set()) & written) - fixed}
        if not lost:
            return uniform
        uniform -= lost


def _on_first_thread(stmt: Stmt, tag: str, uniform: set[Var]) -> Stmt:
    if isinstance(stmt, tirx.AllocBuffer) or nodes.thread_of(stmt) == tag:
        return stmt
    if not spreads_over(stmt, tag) and not outputs_of(stmt) & uniform:
        return nodes.new_loop("first", 1, lambda _: stmt, thread=tag)
    if isinstance(stmt, Realize):
        return stmt
    return rewrite.map_substatements(stmt, lambda child: _on_first_thread(child, tag, uniform))


def _unified(loop: Stmt, threads: Threads) -> Stmt:
    if (tag := nodes.thread_of(loop)) is None:
        return loop
    var = threads.variables[tag]
    value = nodes.integer(0) if nodes.as_int(loop.extent) == 1 else var
    body = rewrite.substitute(
        loop.body, {loop.loop_var: nodes.cast(value, nodes.dtype_of(loop.loop_var))}
    )
    return nodes.loop(var, loop.extent, body, thread=tag)
