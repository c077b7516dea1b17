"""Replaces the loads of a read-only buffer by a formula."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Block, Expr, Stmt, Var
from sparsetir._tvm.prover import Facts
from sparsetir.errors import ProgramError
from sparsetir.ir.iteration import ITERATION_KEY
from sparsetir.ir.program import Program, Stage
from sparsetir.transform.regions import with_inferred_regions


def replace_loads(program: Program, name: str, idx_map: Any) -> Program:
    declared = {str(v.name): v for v in (*program.params, *program.allocs) if nodes.is_buffer(v)}
    if name not in declared:
        hint = "; index arrays get their names in stage II" if program.stage == Stage.I else ""
        raise ProgramError(f"there is no buffer {name!r}, only {', '.join(declared)}{hint}")
    buffer = declared[name]
    if buffer in rewrite.written_buffers(program.body):
        raise ProgramError(f"{name} is written, so a formula cannot replace it")
    formula = (
        idx_map.map_indices if isinstance(idx_map, tirx.IndexMap) else _spread(idx_map, buffer)
    )
    return program.update(body=_Replacement(program, buffer, formula).visit(program.body))


def _spread(idx_map: Callable[..., Any], buffer: Var) -> Callable[[list[Expr]], Any]:
    rank = len(nodes.shape_of(buffer))
    try:
        inspect.signature(idx_map).bind(*range(rank))
    except TypeError:
        raise ProgramError(f"idx_map must take the {rank} indices of {buffer.name}") from None
    return lambda indices: idx_map(*indices)


class _Replacement(rewrite.Rewriter):
    """Calls check an array's values but not a formula's, so what it indexes gets a guard."""

    def __init__(self, program: Program, target: Var, formula: Callable[[list[Expr]], Any]) -> None:
        self.program, self.target, self.formula = program, target, formula
        self.facts = Facts()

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
        return [
            test
            for before, index, size in zip(old, new, nodes.shape_of(buffer), strict=True)
            if rewrite.uses(before, [self.target])
            for test in (index >= 0, index < size)
            if not self.facts.proves(test)
        ]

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
        return nodes.cast(value, dtype) if isinstance(value, Expr) else tirx.const(value, dtype)

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        indices, outer = self.visit_all(store.indices), self.facts
        guards = self._guards(store.buffer, store.indices, indices)
        self.facts = outer.given(nodes.all_of(guards))
        value = self.visit(store.value)
        self.facts = outer
        return nodes.guarded(guards, nodes.store(store.buffer, indices, value))
