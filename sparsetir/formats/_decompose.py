"""Stage I to stage I: replaces an iteration by one part for each rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Load, Realize, Stmt, Var
from sparsetir.analysis.order import carriers
from sparsetir.errors import ProgramError
from sparsetir.formats._parts import Part
from sparsetir.formats._rule import FormatRewriteRule
from sparsetir.ir import SparseIteration
from sparsetir.ir.iteration import decode_iteration, encode_iteration, is_iteration
from sparsetir.ir.program import Program, Stage
from sparsetir.transform._pass import FuncOrModule, apply
from sparsetir.transform.inits import separate_inits
from sparsetir.transform.reduction import as_update


def format_decompose(
    mod: FuncOrModule,
    rules: Sequence[FormatRewriteRule],
    include_format_rewrite_blks: bool = True,
) -> FuncOrModule:
    """Splits each iteration over the rules' buffers into the parts ``{iteration}_{rule}``.

    With ``include_format_rewrite_blks``, iterations annotated ``preprocess`` copy the values to
    the new buffers. Without, the caller passes those ready.
    """
    rules = [rules] if isinstance(rules, FormatRewriteRule) else list(rules)
    if not all(isinstance(rule, FormatRewriteRule) for rule in rules):
        raise ProgramError("format_decompose takes a list of FormatRewriteRule")
    return apply(
        lambda p: decompose(p, rules, include_format_rewrite_blks), mod, "format_decompose"
    )


def decompose(program: Program, rules: Sequence[FormatRewriteRule], with_copies: bool) -> Program:
    program.require("format_decompose", Stage.I)
    groups: dict[tuple[str, ...], list[Part]] = {}
    for rule in rules:
        part = Part(rule, program)
        program = part.program
        groups.setdefault(tuple(rule.axes_before_rewrite), []).append(part)
    for parts in groups.values():
        program = _Decomposition(program, parts).run(with_copies)
    return program


class _Decomposition:
    """The parts over one set of axes, which together hold each entry once."""

    def __init__(self, program: Program, parts: list[Part]) -> None:
        self.program, self.parts, self.first = program, parts, parts[0]
        self.listed = {buffer.data for buffer in self.first.listed}
        self.written = rewrite.written_buffers(program.body)
        for part in parts:
            if {buffer.data for buffer in part.listed} != self.listed:
                raise part.rule._refusal(
                    f"it must rewrite the same buffers as rule {self.first.rule.name!r}"
                )
            if set(part.twins) != set(self.first.twins):
                raise part.rule._refusal(f"it cannot share an output with {self.first.rule.name!r}")

    def run(self, with_copies: bool) -> Program:
        self.program = self.program.update(body=self._map(self.program.body, self._flattened))
        apart = [r for r in rewrite.blocks_in(self.program.body) if self._needs_fill(r)]
        self.program = separate_inits(self.program, always=apart, others=False)
        body = self._map(self.program.body, self._replaced)
        inputs = [data for data in self.first.twins if data not in self.written]
        copies = [part.copy(data, False, True) for part in self.parts for data in inputs]
        return self.program.update(body=nodes.sequence([*(copies if with_copies else ()), body]))

    def _is_target(self, stmt: Stmt) -> bool:
        """Whether an outermost iteration walks the axes, and uses the buffers."""
        if not is_iteration(stmt) or not rewrite.uses(stmt, {*self.listed, *self.first.twins}):
            return False
        nested = [r for r in rewrite.blocks_in(stmt) if is_iteration(r)]
        variables = [v for r in nested for v in decode_iteration(r, self.program.axes).sp_iter_vars]
        is_fill = not rewrite.read_buffers(stmt) and stmt.block.name_hint.endswith("_fill")
        per_entry = set(self.first.twins)
        is_entrywise = all(var.axis in self.first.old for var in variables) and bool(
            rewrite.written_buffers(stmt) & per_entry
        )
        # Tiles gain it nothing, and would merge repeated entries.
        if is_entrywise and self.first.rule._slots:
            return False
        return not is_fill and any(var.axis is self.first.old[-1] for var in variables)

    def _map(self, stmt: Stmt, change: Callable[[SparseIteration], Stmt]) -> Stmt:
        if self._is_target(stmt):
            return change(decode_iteration(stmt, self.program.axes))
        return rewrite.map_substatements(stmt, lambda child: self._map(child, change))

    def _flattened(self, iteration: SparseIteration) -> Stmt:
        """One iteration over all the axes, none of them fused."""
        while not self._walks(iteration):
            inner = iteration.body
            is_plain = iteration.init is None and not iteration.alloc_buffers
            if not is_plain or not is_iteration(inner):
                raise self._refusal(iteration, "its axes must be walked by one iteration")
            inner = decode_iteration(inner, self.program.axes)
            if inner.init is not None and any(v.is_reduction for v in iteration.sp_iter_vars):
                raise self._refusal(iteration, "the inner init runs at each step of the outer")
            iteration = replace(
                inner,
                sp_iter_vars=(*iteration.sp_iter_vars, *inner.sp_iter_vars),
                annotations={**iteration.annotations, **inner.annotations},
            )
        self._check(iteration)
        old = self.first.old
        unfused = [replace(v, fused=False) if v.axis in old else v for v in iteration.sp_iter_vars]
        return encode_iteration(replace(iteration, sp_iter_vars=tuple(unfused)))

    def _walks(self, iteration: SparseIteration) -> bool:
        axes = [var.axis for var in iteration.sp_iter_vars]
        return all(axes.count(axis) == 1 for axis in self.first.old)

    def _refusal(self, iteration: SparseIteration, reason: str) -> ProgramError:
        return self.first.rule._refusal(f"{iteration.name!r} cannot be decomposed: {reason}")

    def _check(self, iteration: SparseIteration) -> None:
        old = self.first.old
        nested = [r for r in rewrite.blocks_in(iteration.body) if is_iteration(r)]
        inner = [v for r in nested for v in decode_iteration(r, self.program.axes).sp_iter_vars]
        own = [var for var in iteration.sp_iter_vars if var.axis in old]
        for var in (*iteration.sp_iter_vars, *inner):
            if (var.attached_to is not None) if var in own else (var.needs in old):
                raise self._refusal(iteration, f"axis {var.axis.name} hangs from its positions")
        extents = [(var.var, var.axis.length + 1) for var in iteration.sp_iter_vars]
        for access, carrying in carriers(self.program, iteration.body, extents):
            is_own = access.buffer in set(iteration.alloc_buffers)
            if not is_own and any(var.var in carrying for var in own):
                raise self._refusal(
                    iteration, f"the order of its uses of {access.buffer.name} matters"
                )
        for store in rewrite.find(iteration.body, tirx.BufferStore):
            update = as_update(store)
            reduces = update and not all(rewrite.uses(list(store.indices), [v.var]) for v in own)
            if update and reduces and update.reducer != "sum" and self.first.rule._slots:
                raise self._refusal(
                    iteration,
                    f"a gap in a tile is a real zero, which would enter the {update.reducer}",
                )

    def _needs_fill(self, realize: Realize) -> bool:
        """The init of a twin stays with its part, where each slot is its own element."""
        if not self._is_target(realize) or realize.block.init is None:
            return False
        outputs = rewrite.written_buffers(realize.block.init)
        if outputs & set(self.first.twins) and outputs - set(self.first.twins):
            iteration = decode_iteration(realize, self.program.axes)
            raise self._refusal(iteration, "its init sets both sparse and dense outputs")
        return not outputs & set(self.first.twins)

    def _replaced(self, iteration: SparseIteration) -> Stmt:
        """A buffer that the function writes is copied to its twins for each use, and back."""
        whole = encode_iteration(iteration)
        changing = [d for d in self.first.twins if d in self.written and rewrite.uses(whole, [d])]
        outputs = rewrite.written_buffers(whole)
        before = [data for data in changing if not _overwrites(iteration, data)]
        return nodes.sequence(
            [
                *(part.copy(data, back=False) for part in self.parts for data in before),
                *(part.of(iteration) for part in self.parts),
                *(
                    p.copy(data, back=True)
                    for p in self.parts
                    for data in changing
                    if data in outputs
                ),
            ]
        )


def _overwrites(iteration: SparseIteration, data: Var) -> bool:
    """Whether the iteration sets every element of a buffer before it reads any."""
    for stmt in nodes.statements(nodes.sequence([iteration.init, iteration.body])):
        if rewrite.uses(stmt, [data]):
            is_store = isinstance(stmt, tirx.BufferStore) and stmt.buffer.same_as(data)
            own = {var.var for var in iteration.sp_iter_vars}
            reads = [load for load in rewrite.find(stmt, Load) if load.source.same_as(data)]
            return is_store and not reads and all(index in own for index in stmt.indices)
    return False
