"""Whether the iterations of a loop can run in any order, or at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import Access, accesses, outputs_of
from sparsetir.analysis.guarantees import Guarantees
from sparsetir.analysis.overlap import Overlap


@dataclass
class Dependence:
    """``shared`` lists the buffers in which two iterations may meet.

    The others are safe if the ids of the axes in ``distinct`` are.
    """

    shared: list[Var] = field(default_factory=list)
    distinct: set[str] = field(default_factory=set)


def dependence(
    loop: Stmt,
    facts: Facts,
    guarantees: Guarantees,
    buffers: set[Var] | None = None,
    trust_ids: bool = False,
) -> Dependence:
    """Looks at ``buffers``, or else at all that the loop writes."""
    result, varying = Dependence(), rewrite.written_buffers(loop)
    if nodes.as_int(loop.extent) == 1:
        return result
    found = accesses(loop, facts, outputs_of(loop) if buffers is None else buffers)
    for first, second in conflicting_pairs(found):
        if any(map(first.buffer.same_as, result.shared)):
            continue
        for trust in (False, True) if trust_ids else (False,):
            overlap = Overlap(first, second, varying, guarantees, trust)
            if overlap.implies_equal(loop.loop_var, loop.loop_var):
                result.distinct |= overlap.trusted
                break
        else:
            result.shared.append(first.buffer)
    return result


def is_independent(loop: Stmt, facts: Facts, guarantees: Guarantees) -> bool:
    return not dependence(loop, facts, guarantees).shared


def conflicting_pairs(
    these: Sequence[Access], those: Sequence[Access] | None = None
) -> Iterator[tuple[Access, Access]]:
    """The pairs whose order matters if they meet: within ``these``, or between the two lists."""
    for k, first in enumerate(these):
        for second in these[k:] if those is None else those:
            commute = first.atomic is not None and first.atomic == second.atomic
            is_read_only = not (first.is_write or second.is_write)
            if first.buffer.same_as(second.buffer) and not (commute or is_read_only):
                yield first, second
