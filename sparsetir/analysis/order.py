"""Whether a new order of loops keeps the order of the accesses that depend on it."""

from collections.abc import Iterator, Sequence

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Realize, Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import Access, accesses, made_atomic, outputs_of
from sparsetir.analysis.guarantees import Guarantees
from sparsetir.analysis.independence import conflicting_pairs
from sparsetir.analysis.overlap import Overlap
from sparsetir.errors import ScheduleError
from sparsetir.ir.iteration import is_iteration
from sparsetir.ir.program import Program, Stage
from sparsetir.transform.reduction import COPY_KEY, FILLED_KEY, as_update

# What calls guarantee is stated for flat buffers, which these are not yet.
_NO_GUARANTEES = Guarantees(Program(Stage.III, (), nodes.nothing()))


def carriers(
    program: Program, body: Stmt, extents: Sequence[tuple[Var, Expr | None]]
) -> Iterator[tuple[Access, set[Var]]]:
    """For each pair of accesses whose order matters, the variables in which they may differ.

    A variable lies from 0 to below its extent, or anywhere if that is None.
    """
    facts = Facts(tuple((var, extent) for var, extent in extents if extent is not None))
    counters = {var for var, extent in extents if nodes.as_int(extent) != 1}
    opened = _Opening(counters).visit(body)
    inner = [realize.block for realize in rewrite.blocks_in(body)]
    varying = {*counters, *rewrite.written_buffers(opened)}
    varying |= {iter_var.var for block in inner for iter_var in block.iter_vars}
    varying |= {bind.var for bind in rewrite.find(body, tirx.Bind)}
    buffers = outputs_of(opened) - _own_caches(program, body)
    buffers -= {buffer for block in inner for buffer in block.alloc_buffers}
    for first, second in conflicting_pairs(accesses(opened, facts, buffers)):
        if _may_alias(program, first, second):
            yield first, counters
        else:
            overlap = Overlap(first, second, varying, _NO_GUARANTEES)
            yield first, {var for var in counters if not overlap.implies_equal(var, var)}


def require_kept_order(
    buffer: Var, carrying: set[Var], old: Sequence[Var], new: Sequence[Var]
) -> None:
    before, after = ([var for var in order if var in carrying] for order in (old, new))
    for first, second in zip(before, after, strict=True):
        if not first.same_as(second):
            raise ScheduleError(
                f"{first.name} and {second.name} may reach the same element of {buffer.name}, "
                "and not only to add to it, so swapping them could change the result"
            )


def _may_alias(program: Program, first: Access, second: Access) -> bool:
    """A fused loop counts entries from row 0, so two subscripts can differ and yet meet."""
    sparse = program.buffers.get(first.buffer)
    is_ragged = sparse is not None and any(axis.is_variable for axis in sparse.axes)
    if not is_ragged or program.stage != Stage.II:
        return False
    return not nodes.same_indices(first.indices or (), second.indices or ())


def cache_names(root: Stmt) -> set[str]:
    """The caches that a block under ``root`` fills or empties."""
    marks = (realize.block.annotations for realize in rewrite.blocks_in(root))
    return {str(own[COPY_KEY]) for own in marks if COPY_KEY in own}


def _own_caches(program: Program, body: Stmt) -> set[Var]:
    names = cache_names(body)
    caches = {buffer for buffer in rewrite.written_buffers(body) if buffer.name in names}
    if not caches:
        return caches
    return caches - rewrite.used_vars(rewrite.replace(program.body, body, nodes.nothing()))


class _Opening(rewrite.Rewriter):
    """Writes out the blocks' variables, and marks updates as free of order."""

    def __init__(self, counters: set[Var]) -> None:
        self.counters = counters
        self.values: dict[Var, Expr] = {}

    def visit_Var(self, var: Var) -> Expr:
        return self.values.get(var, var)

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        store = self.rebuild(store)
        return made_atomic(store) if as_update(store) else store

    def visit_SBlockRealize(self, realize: Realize) -> Stmt:
        block, reduced = realize.block, []
        if not is_iteration(realize):
            for iter_var, value in zip(block.iter_vars, realize.iter_values, strict=True):
                self.values[iter_var.var] = self.visit(value)
                reduced += [self.values[iter_var.var]] * (iter_var.iter_type == nodes.REDUCE)
        if block.match_buffers:
            return Realize([], True, nodes.with_block(self.rebuild(block), iter_vars=[]))
        # The first step of a reduction is the first in any order.
        is_apart = FILLED_KEY in block.annotations or rewrite.uses(reduced, self.counters)
        parts = [None if is_apart else block.init, block.body]
        body = nodes.sequence(self.visit(part) for part in parts if part is not None)
        return nodes.guarded([self.visit(realize.predicate)], body)
