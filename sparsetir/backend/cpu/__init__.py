"""From stage III to machine code for this processor."""

from tvm import tirx

from sparsetir._tvm import nodes
from sparsetir.backend.cpu.guards import without_sure_guards
from sparsetir.backend.cpu.lowering import finish, lower_atomics, wrapping
from sparsetir.backend.cpu.memory import compact_temporaries
from sparsetir.backend.cpu.prefetch import with_prefetches
from sparsetir.backend.cpu.threads import (
    is_parallel,
    on_threads,
    one_after_another,
    without_gpu_threads,
)
from sparsetir.backend.cpu.vectors import vectorize
from sparsetir.backend.loops.entry import entry_function
from sparsetir.backend.loops.flattening import Flattening, inline_views, widen_offsets
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.horizontal import launch_groups
from sparsetir.backend.loops.integers import with_integers_defined
from sparsetir.backend.loops.peeling import peel
from sparsetir.backend.loops.races import check_races
from sparsetir.ir.ranges import MODEST, Ranges


def lower_for_cpu(function: LoopFunction) -> tirx.PrimFunc:
    flattening, ranges, nests = Flattening(function), Ranges(function.program, MODEST), []
    apart = [_threaded(without_gpu_threads(nest), function) for nest in function.nests]
    for group in launch_groups(
        apart, function, lambda *pair: all(is_parallel(apart[k]) for k in pair)
    ):
        nest = compact_temporaries(
            one_after_another([peel(apart[k], ranges) for k in group]), function
        )
        nest = inline_views(flattening.visit(lower_atomics(nest, function)))
        nest = vectorize(with_prefetches(nest, function), function)
        nest = widen_offsets(nest, always=True)
        nests.append(with_integers_defined(nest, function, wrapping, {}, slack=0))
    return finish(entry_function(function, flattening, nodes.sequence(nests)))


def _threaded(nest: nodes.Stmt, function: LoopFunction) -> nodes.Stmt:
    check_races(nest, function)
    return without_sure_guards(on_threads(nest, function), function)
