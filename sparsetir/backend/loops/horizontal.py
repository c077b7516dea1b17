"""Finds the loop nests that the attribute ``horizontal_fuse`` lets share a launch."""

from collections.abc import Callable, Sequence

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import accesses, outputs_of
from sparsetir.analysis.independence import conflicting_pairs
from sparsetir.analysis.overlap import Overlap
from sparsetir.backend.loops.function import LoopFunction

FUSE_KEY = "horizontal_fuse"


def launch_groups(
    nests: Sequence[Stmt], function: LoopFunction, fit: Callable[[int, int], bool]
) -> list[list[int]]:
    """Runs of independent nests, by their numbers. The target says which two ``fit`` together."""
    groups: list[list[int]] = []
    is_wanted = nodes.flag(function.program.attrs, FUSE_KEY)
    for k, nest in enumerate(nests):
        peers = groups[-1] if groups and is_wanted else []
        needs = [_needs(nests[p], nest, function) if fit(p, k) else None for p in peers]
        if peers and None not in needs:
            peers.append(k)
            function.disjoint.update(pair for pairs in needs for pair in pairs or ())
        else:
            groups.append([k])
    return groups


def _needs(first: Stmt, second: Stmt, function: LoopFunction) -> set[tuple[str, str]] | None:
    """The index arrays that must be disjoint for two nests to be independent, if that is enough."""
    buffers = outputs_of(first) | outputs_of(second)
    buffers &= rewrite.used_vars(first) & rewrite.used_vars(second)
    varying, pairs = rewrite.written_buffers([first, second]), set()
    for a, b in conflicting_pairs(*(accesses(nest, Facts(), buffers) for nest in (first, second))):
        overlap = Overlap(a, b, varying, function.guarantees)
        if overlap.is_impossible:
            continue
        # A producer and its consumer over one pattern meet on purpose.
        if not (a.is_write and b.is_write) or (arrays := overlap.common_id()) is None:
            return None
        pairs.add((str(arrays[0].name), str(arrays[1].name)))
    return pairs
