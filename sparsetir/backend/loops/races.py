"""Refuses a schedule whose loops would race."""

from collections.abc import Callable

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import facts_inside
from sparsetir.analysis.independence import dependence
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.errors import ScheduleError
from sparsetir.transform.reduction import updates_of

_HOW = {nodes.PARALLEL: "parallel", nodes.VECTORIZED: "vectorized"}


def check_races(
    stmt: Stmt,
    function: LoopFunction,
    is_handled: Callable[[Stmt, Var], bool] = lambda loop, buffer: False,
    facts: Facts = Facts(),  # noqa: B008
) -> None:
    """``is_handled`` says that the target itself makes a loop's updates of a buffer safe."""
    if isinstance(stmt, tirx.For) and stmt.kind not in (nodes.SERIAL, nodes.UNROLLED):
        found = dependence(stmt, facts, function.guarantees, trust_ids=True)
        for buffer in found.shared:
            if not is_handled(stmt, buffer):
                raise ScheduleError(_explain(stmt, buffer))
        function.distinct |= found.distinct
    for child in rewrite.substatements(stmt):
        check_races(child, function, is_handled, facts_inside(stmt, child, facts))


def _explain(loop: Stmt, buffer: Var) -> str:
    how = _HOW.get(loop.kind) or f"bound to {nodes.thread_of(loop)}"
    can_be_atomic = updates_of(loop, buffer) and loop.kind != nodes.VECTORIZED
    mend = 'annotate the block "atomic", or keep' if can_be_atomic else "keep"
    return (
        f"loop {loop.loop_var.name} is {how}, but two of its iterations may reach the same "
        f"element of {buffer.name}, which is a race; {mend} the loop serial"
    )
