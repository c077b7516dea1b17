"""Tells where a store happens: one to an element that is out of range or not stored does not."""

from sparsetir._autodiff.stores import Store, loops_of
from sparsetir._autodiff.tracing import Trace
from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Expr
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import end_of
from sparsetir.ir.buffer import as_position


def range_tests(store: Store, trace: Trace) -> list[Expr] | None:
    """The tests under which the element exists, or None if only a lookup can tell."""
    program, tape = trace.program, trace.tape
    sparse, own = program.buffers.get(store.buffer), store.own_dimensions(program)
    facts, tests = Facts(), []
    for var in store.variables:
        if program.is_bounded(var.axis):
            facts = facts.within(var.var, var.axis.length)
    for loop in loops_of(store.frames):
        if (end := end_of(loop)) is not None:
            facts = facts.within(loop.loop_var, tape.opened(end))
    for dim, (index, size) in enumerate(
        zip(store.indices, nodes.shape_of(store.buffer), strict=True)
    ):
        if dim in own:
            continue
        if sparse is not None:
            if sparse.axes[dim].parent is not None or as_position(index) is not None:
                return None
            size = size if len(sparse.axes) == 1 else sparse.axes[dim].length
        index = nodes.cast(index, nodes.wider(nodes.dtype_of(index)))
        for test in (index >= 0, index < size):
            # The prover takes it that nothing wraps, which is safe only for a bare variable.
            if tape.steps_in(index) or not facts.proves(test):
                tests.append(test)
    return tests
