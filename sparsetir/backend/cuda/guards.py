"""Replaces thread loops by guards, keeping barriers where all their threads reach them."""

from dataclasses import dataclass

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Realize, Stmt
from sparsetir.backend.cuda.barriers import BLOCK_BARRIER, WARP_BARRIER, calls
from sparsetir.backend.cuda.reductions import SHUFFLE
from sparsetir.backend.cuda.threads import LANE, THREAD_TAGS, Threads, is_warp_intrinsic
from sparsetir.backend.loops.tidy import can_fault
from sparsetir.errors import ScheduleError


@dataclass(frozen=True, eq=False)
class _Guard:
    """``tag`` is set where the test only keeps a thread inside its loop's extent."""

    test: Expr
    tag: str | None = None


def without_thread_loops(body: Stmt, threads: Threads) -> Stmt:
    return _Guarding(threads).emit(body, [])


class _Guarding:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads

    def emit(self, stmt: Stmt, guards: list[_Guard]) -> Stmt:
        """A guard that differs between threads that must stay together moves further in."""
        together = _axes_kept_together(stmt, {guard.tag for guard in guards})
        now: list[Expr] = []
        later: list[_Guard] = []
        for guard in guards:
            waits = self._differs(guard.test, together) or (later and can_fault(guard.test))
            if waits:
                later.append(guard)
            else:
                now.append(guard.test)
        return nodes.guarded(now, self._inside(stmt, later, together))

    def _inside(self, stmt: Stmt, guards: list[_Guard], together: set[str]) -> Stmt:
        if (tag := nodes.thread_of(stmt)) is not None:
            guards = [guard for guard in guards if guard.tag != tag]
            if not nodes.same_index(stmt.extent, self.threads.extents[tag]):
                guards.append(_Guard(stmt.loop_var < stmt.extent, tag))
            return self.emit(stmt.body, guards)
        if isinstance(stmt, tirx.IfThenElse) and (
            guards or self._differs(stmt.condition, together)
        ):
            tests = [_Guard(test) for test in nodes.conjuncts(stmt.condition)]
            parts = [self.emit(stmt.then_case, guards + tests)]
            if stmt.else_case is not None:
                parts.append(self.emit(stmt.else_case, [*guards, _Guard(tirx.Not(stmt.condition))]))
            return nodes.sequence(parts)
        if isinstance(stmt, tirx.For) and self._differs(stmt.extent, together):
            raise ScheduleError(
                f"the threads of a block must wait for each other inside loop "
                f"{stmt.loop_var.name}, but its length differs between them; share memory there "
                f"only along {LANE}, bound to 32 threads or fewer (a power of two)"
            )
        if isinstance(stmt, Realize) and guards:
            raise ScheduleError(f"a whole warp must run {stmt.block.name_hint}, but it is guarded")
        if isinstance(stmt, Realize):
            return stmt
        return rewrite.map_substatements(stmt, lambda child: self.emit(child, guards))

    def _differs(self, value: Expr, axes: set[str]) -> bool:
        threads, used = self.threads, rewrite.used_vars(value) if axes else set()
        return any(
            threads.variables[tag] in used
            or any(tag not in threads.uniform[buffer] for buffer in used & threads.private)
            for tag in axes.intersection(threads.plural)
        )


def _axes_kept_together(stmt: Stmt, guarded_axes: set[str | None]) -> set[str]:
    """A loop over an axis starts afresh, even where an outer loop over it has ended."""
    axes: set[str] = set()
    for inner in rewrite.find_statements(stmt, lambda _: True):
        if calls(inner, BLOCK_BARRIER):
            return set(THREAD_TAGS)
        if is_warp_intrinsic(inner) or calls(inner, WARP_BARRIER) or calls(inner, SHUFFLE):
            axes.add(LANE)
        elif (tag := nodes.thread_of(inner)) is not None and tag in guarded_axes:
            axes.add(tag)
    return axes
