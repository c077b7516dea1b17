"""Shared buffers that are allocated inside a thread loop, and loops bound twice to one axis.

In serial order each iteration fills its own copy of such a buffer. Where all copies would be
equal, the threads fill one together, and an inner loop over the same axis divides that work.
Anywhere else the inner loop is serial, and each thread keeps its copy.
"""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Realize, Stmt, Var
from sparsetir.analysis.accesses import allocated_in, outputs_of
from sparsetir.backend.cuda.flow import inputs_of_writes
from sparsetir.backend.cuda.threads import THREAD_TAGS, Threads, spreads_over


def resolve_nesting(stmt: Stmt, threads: Threads) -> Stmt:
    if (tag := nodes.thread_of(stmt)) is not None:
        joint = _joint_buffers(stmt) if tag in THREAD_TAGS else set()
        for buffer in joint:
            threads.joint[buffer].add(tag)
        stmt = nodes.with_loop(stmt, body=_divided(stmt.body, tag, joint))
    return rewrite.map_substatements(stmt, lambda child: resolve_nesting(child, threads))


def _joint_buffers(loop: Stmt) -> set[Var]:
    joint = {b for b in allocated_in(loop) if nodes.scope_of(b).startswith("shared")}
    if not joint:
        return joint
    inputs, differing = inputs_of_writes(loop.body), {loop.loop_var, *rewrite.written_buffers(loop)}
    while lost := {b for b in joint if (inputs.get(b, differing) & differing) - joint}:
        joint -= lost
    return joint


def _divided(stmt: Stmt, tag: str, joint: set[Var]) -> Stmt:
    outputs = outputs_of(stmt)
    is_joint = bool(outputs) and outputs <= joint
    if nodes.thread_of(stmt) == tag:
        if is_joint:
            return stmt
        stmt = nodes.with_kind(stmt, nodes.SERIAL)
    elif is_joint and not spreads_over(stmt, tag):
        return nodes.new_loop("first", 1, lambda _: stmt, thread=tag)
    if isinstance(stmt, Realize | tirx.BufferStore):
        return stmt
    return rewrite.map_substatements(stmt, lambda child: _divided(child, tag, joint))
