"""Replaces the loads of a read-only buffer by a formula."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Block, Expr, Realize, Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.errors import ProgramError
from sparsetir.ir.iteration import ITERATION_KEY
from sparsetir.ir.program import Program, Stage
from sparsetir.ir.verify import implied_arrays
from sparsetir.transform.regions import with_inferred_regions


def replace_loads(program: Program, name: str, idx_map: Any) -> Program:
    declared = {str(v.name): v for v in (*program.params, *program.allocs) if nodes.is_buffer(v)}
    if name not in declared:
        hint = "; index arrays get their names in stage II" if program.stage == Stage.I else ""
        raise ProgramError(f"there is no buffer {name!r}, only {', '.join(declared)}{hint}")
    buffer = declared[name]
    if buffer in rewrite.written_buffers(program.body):
        raise ProgramError(f"{name} is written, so a formula cannot replace it")
    for axis, role in implied_arrays(program):
        if getattr(axis, role) == program.handle_of(buffer):
            raise ProgramError(
                f"{name} is the {role} of {axis.name}, which lowering has yet to read; call "
                f"{'lower_sparse_buffer' if role == 'indptr' else 'lower_sparse_iter'} first"
            )
    formula = _formula(idx_map, buffer)
    return program.update(body=_Replacement(program, buffer, formula).visit(program.body))


def _formula(idx_map: Any, buffer: Var) -> Callable[[list[Expr]], Any]:
    rank = len(nodes.shape_of(buffer))
    wrong_rank = ProgramError(f"idx_map must take the {rank} indices of {buffer.name}")
    if isinstance(idx_map, tirx.IndexMap):
        if len(idx_map.initial_indices) != rank:
            raise wrong_rank
        return idx_map.map_indices
    if not callable(idx_map):
        raise ProgramError(f"idx_map must be a function or an IndexMap, not {idx_map!r}")
    try:
        inspect.signature(idx_map).bind(*range(rank))
    except TypeError:
        raise wrong_rank from None
    return lambda indices: idx_map(*indices)


def _influenced(body: Stmt, source: Var) -> set[Var]:
    """``source``, and the variables and integer buffers whose values depend on it."""
    flows: list[tuple[Any, Iterable[Var]]] = []
    for stmt in rewrite.find(body, Stmt):
        match stmt:
            case tirx.Bind():
                flows.append((stmt.value, [stmt.var]))
            case tirx.For():
                flows.append(([stmt.min, stmt.extent], [stmt.loop_var]))
            case Realize():
                pairs = zip(stmt.iter_values, stmt.block.iter_vars, strict=True)
                flows += [(value, [iter_var.var]) for value, iter_var in pairs]
            case tirx.BufferStore() if nodes.is_integer(stmt.value):
                flows.append((stmt.value, [stmt.buffer]))
            case tirx.While():
                flows.append((stmt.condition, rewrite.written_buffers(stmt.body)))
    found, count = {source}, 0
    while count < len(found):
        count = len(found)
        found |= {var for cause, effects in flows if rewrite.uses(cause, found) for var in effects}
    return found


class _Replacement(rewrite.Rewriter):
    """Calls check an array's values but not a formula's, so what it indexes gets a guard."""

    def __init__(self, program: Program, target: Var, formula: Callable[[list[Expr]], Any]) -> None:
        self.program, self.target, self.formula = program, target, formula
        self.facts, self.unchecked = Facts(), _influenced(program.body, target)

    @contextlib.contextmanager
    def _within(self, ranges: Sequence[tuple[Var, Any]]) -> Iterator[None]:
        outer = self.facts
        for var, span in ranges:
            if nodes.as_int(span.min) == 0:
                self.facts = self.facts.within(var, span.extent)
        yield
        self.facts = outer

    def visit_For(self, loop: Stmt) -> Stmt:
        with self._within([(loop.loop_var, loop)]):
            return self.rebuild(loop)

    def visit_SBlock(self, block: Block) -> Block:
        with self._within([(iter_var.var, iter_var.dom) for iter_var in block.iter_vars]):
            changed = self.rebuild(block)
        keeps_regions = ITERATION_KEY in block.annotations or block.match_buffers
        return changed if keeps_regions else with_inferred_regions(changed)

    def _guards(self, buffer: Var, old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        if self.program.stage == Stage.I:
            return []
        tests = [
            test
            for dim, size in enumerate(nodes.shape_of(buffer))
            if rewrite.uses(old[dim], self.unchecked)
            for test in (new[dim] >= 0, new[dim] < size)
        ]
        return [test for test in tests if not self.facts.proves(test)]

    def visit_TensorLoad(self, load: Expr) -> Expr:
        indices, dtype = self.visit_all(load.indices), nodes.dtype_of(load)
        if not load.source.same_as(self.target):
            sparse = self.program.buffers.get(load.source)
            default = sparse.default_value if sparse else None
            return nodes.select(
                self._guards(load.source, load.indices, indices),
                nodes.load(load.source, indices),
                tirx.const(0, dtype) if default is None else default,
            )
        value = self.formula(indices)
        if isinstance(value, Sequence):
            if len(value) != 1:
                raise ProgramError(f"idx_map must give one value, not {len(value)}")
            value = value[0]
        if not isinstance(value, Expr | numbers.Real):
            raise ProgramError(f"idx_map must give a number or an expression, not {value!r}")
        return nodes.cast(value, dtype) if isinstance(value, Expr) else tirx.const(value, dtype)

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        indices, outer = self.visit_all(store.indices), self.facts
        guards = self._guards(store.buffer, store.indices, indices)
        self.facts = outer.given(nodes.all_of(guards))
        value = self.visit(store.value)
        self.facts = outer
        return nodes.guarded(guards, nodes.store(store.buffer, indices, value))
