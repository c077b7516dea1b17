"""Puts a barrier wherever one thread's access must come before another's."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Realize, Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import Access, accesses, facts_inside, outputs_of
from sparsetir.analysis.independence import conflicting_pairs
from sparsetir.analysis.overlap import Overlap
from sparsetir.backend.cuda.threads import BLOCK_TAGS, CHUNKS_KEY, LANE, Threads
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.errors import ScheduleError

WARP_BARRIER = "__syncwarp"
BLOCK_BARRIER = "__syncthreads"


def with_barriers(body: Stmt, threads: Threads, function: LoopFunction) -> Stmt:
    return _Barriers(body, threads, function).place(body, Facts(), [])


class _Barriers:
    """``around`` lists the thread loops that enclose a statement."""

    def __init__(self, body: Stmt, threads: Threads, function: LoopFunction) -> None:
        self.threads, self.guarantees = threads, function.guarantees
        self.written = rewrite.written_buffers(body)
        self.buffers = outputs_of(body) - threads.private

    def place(self, stmt: Stmt, facts: Facts, around: list[str]) -> Stmt:
        if isinstance(stmt, Realize) or not rewrite.substatements(stmt):
            return stmt
        tag = nodes.thread_of(stmt)
        inner = around if tag is None else [*around, tag]
        placed = rewrite.map_substatements(
            stmt, lambda child: self.place(child, facts_inside(stmt, child, facts), inner)
        )
        buffers = {buffer for buffer in self.buffers if self._open_axes(buffer, around)}
        if isinstance(stmt, tirx.SeqStmt):
            return self._between(placed, facts, around, buffers)
        if isinstance(stmt, tirx.For) and tag is None and nodes.as_int(stmt.extent) != 1:
            if CHUNKS_KEY in stmt.annotations:
                buffers = {buffer for buffer in buffers if buffer in self.threads.temporaries}
            uses = accesses(stmt, facts, buffers)
            barrier = self._barrier(uses, None, around, stmt.loop_var)
            return nodes.with_loop(placed, body=nodes.sequence([placed.body, barrier]))
        return placed

    def _between(self, seq: Stmt, facts: Facts, around: list[str], buffers: set[Var]) -> Stmt:
        parts: list[Stmt | None] = []
        # The accesses since the last barrier of any kind, and since the last for the whole block.
        recent: list[Access] = []
        earlier: list[Access] = []
        for stmt in nodes.statements(seq):
            uses = accesses(stmt, facts, buffers)
            barrier = self._barrier(earlier, uses, around)
            if not calls(barrier, BLOCK_BARRIER):
                barrier = self._barrier(recent, uses, around)
            if barrier is not None:
                earlier, recent = [] if calls(barrier, BLOCK_BARRIER) else earlier + recent, []
            parts += [barrier, stmt]
            recent += uses
        return nodes.sequence(parts)

    def _open_axes(self, buffer: Var, around: list[str]) -> list[str]:
        """The axes whose threads may meet. The race check has cleared the enclosing loops."""
        is_shared = nodes.scope_of(buffer) == "shared"
        return [
            tag
            for tag in self.threads.plural
            if around.count(tag) <= (tag in self.threads.joint[buffer])
            and not (is_shared and tag in BLOCK_TAGS)
        ]

    def _barrier(
        self,
        these: list[Access],
        those: list[Access] | None,
        around: list[str],
        step: Expr | None = None,
    ) -> Stmt | None:
        """With ``step``, only accesses in different steps of a loop count."""
        crossing: set[str] = set()
        for first, second in conflicting_pairs(these, those):
            variables = {
                t: self.threads.variables[t] for t in self._open_axes(first.buffer, around)
            }
            if crossing >= set(variables):
                continue
            overlap = Overlap(first, second, {*variables.values(), *self.written}, self.guarantees)
            if step is not None and overlap.implies_equal(step, step):
                continue
            crossing |= {t for t, var in variables.items() if not overlap.implies_equal(var, var)}
            if blocks := sorted(crossing & set(BLOCK_TAGS)):
                raise ScheduleError(
                    f"different blocks along {blocks[0]} may reach the same element of "
                    f"{first.buffer.name}, one after the other, and blocks cannot wait for each "
                    f"other; bind {blocks[0]} to a loop around all uses of {first.buffer.name}"
                )
        if crossing == {LANE} and self.threads.has_lane_groups:
            return tirx.Evaluate(tirx.call_extern("void", WARP_BARRIER, self.threads.lane_mask()))
        return tirx.Evaluate(tirx.call_extern("void", BLOCK_BARRIER)) if crossing else None


def calls(stmt: Stmt | None, name: str) -> bool:
    """Whether a store or an evaluation calls an external function."""
    if not isinstance(stmt, tirx.Evaluate | tirx.BufferStore):
        return False
    externs = [
        call for call in rewrite.find(stmt, nodes.Call) if nodes.is_call(call, "call_extern")
    ]
    return any(call.args[0].value == name for call in externs)
