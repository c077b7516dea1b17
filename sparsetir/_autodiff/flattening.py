"""Brings a program into the form in which each element is finished before it is read."""

from dataclasses import replace
from typing import Any

from tvm import tirx

from sparsetir._autodiff.stores import Store, stores_of
from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Load, Realize, Stmt, Var
from sparsetir.errors import ProgramError
from sparsetir.ir import Axis, SparseBuffer, SpIterVar
from sparsetir.ir.buffer import Layout, index_space
from sparsetir.ir.iteration import decode_iteration, encode_iteration, is_iteration
from sparsetir.ir.program import Program
from sparsetir.transform.inits import separate_inits


def flattened(program: Program) -> Program:
    with_init = [
        r for r in rewrite.blocks_in(program.body) if is_iteration(r) and r.block.init is not None
    ]
    hoisting = _Hoisting(separate_inits(program, always=with_init))
    body = hoisting.visit(hoisting.program.body)
    return _in_versions(hoisting.program.update(body=body))


def twin(program: Program, model: Var, name: str, dtype: str | None = None) -> tuple[Program, Var]:
    """A buffer laid out like ``model``. The caller makes it a parameter or a temporary."""
    name, dtype = nodes.fresh_name(name, program.names()), dtype or nodes.dtype_of(model)
    data = nodes.new_buffer(name, nodes.shape_of(model), dtype)
    if model not in program.buffers:
        return program, data
    sparse = replace(program.buffers[model], data=data, default_value=None)
    return program.update(buffers={**program.buffers, data: sparse}), data


class _Hoisting(rewrite.Rewriter):
    """Writes out the values that are assigned once, and gives each other local buffer a copy for
    every point of the iterations around it.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.variables: list[SpIterVar] = []
        self.in_loop = False
        self.values: dict[Var, Expr] = {}
        self.hoisted: dict[Var, tuple[Var, list[Expr]]] = {}

    def visit_Var(self, var: Var) -> Expr:
        return self.values.get(var, var)

    def _element(self, buffer: Var, indices: Any) -> tuple[Var, list[Expr]]:
        data, leading = self.hoisted.get(buffer, (buffer, []))
        kept = self.visit_all(indices)
        return data, [*leading, *kept][: len(nodes.shape_of(data))]

    def visit_TensorLoad(self, load: Expr) -> Expr:
        if load.source in self.values:
            return self.values[load.source]
        return nodes.load(*self._element(load.source, load.indices))

    def visit_BufferStore(self, store: Stmt) -> Stmt:
        return nodes.store(*self._element(store.buffer, store.indices), self.visit(store.value))

    def visit_For(self, loop: Stmt) -> Stmt:
        outer, self.in_loop = self.in_loop, True
        loop, self.in_loop = self.rebuild(loop), outer
        return loop

    def visit_SBlockRealize(self, realize: Realize) -> Stmt:
        if not is_iteration(realize):
            return realize
        iteration, outer = decode_iteration(realize, self.program.axes), self.variables
        self.variables = [*outer, *iteration.sp_iter_vars]
        body = self._sequence(nodes.statements(iteration.body), list(iteration.alloc_buffers))
        self.variables = outer
        return encode_iteration(replace(iteration, body=body, alloc_buffers=()))

    def visit_SeqStmt(self, seq: Stmt) -> Stmt:
        return self._sequence(nodes.statements(seq), [])

    def _sequence(self, stmts: list[Stmt], buffers: list[Var]) -> Stmt:
        buffers = [*buffers, *(s.buffer for s in stmts if isinstance(s, tirx.AllocBuffer))]
        stmts = [stmt for stmt in stmts if not isinstance(stmt, tirx.AllocBuffer)]
        named = {s.buffer for k, s in enumerate(stmts) if _names_a_value(stmts, k, buffers)}
        for buffer in buffers:
            if buffer not in named and rewrite.uses(stmts, [buffer]):
                self._hoist(buffer)
        kept = []
        for k, stmt in enumerate(stmts):
            if isinstance(stmt, tirx.Bind):
                if rewrite.read_buffers(stmt) & rewrite.written_buffers(stmts[k:]):
                    raise ProgramError(
                        f"grad cannot keep {stmt.var.name}, whose inputs then change"
                    )
                self.values[stmt.var] = self.visit(stmt.value)
            elif isinstance(stmt, tirx.BufferStore) and stmt.buffer in named:
                self.values[stmt.buffer] = self.visit(stmt.value)
            else:
                kept.append(self.visit(stmt))
        return nodes.sequence(kept)

    def _hoist(self, buffer: Var) -> None:
        program, shape = self.program, nodes.shape_of(buffer)
        is_cell = nodes.as_int(nodes.product(shape)) == 1 and bool(self.variables)
        taken = program.names()
        own = [
            Axis(nodes.fresh_name(f"{buffer.name}_axis", taken), n) for n in shape * (not is_cell)
        ]
        axes = (*(var.axis for var in self.variables), *own)
        try:
            if self.in_loop or any(var.attached_to for var in self.variables):
                raise ProgramError("it is under a plain loop or an attached axis")
            Layout(axes)
        except ProgramError as error:
            raise ProgramError(
                f"grad cannot keep the local buffer {buffer.name} for the backward pass: {error}"
            ) from None
        name = nodes.fresh_name(buffer.name, taken)
        data = nodes.new_buffer(name, index_space(axes, nodes.integer(0)), nodes.dtype_of(buffer))
        self.hoisted[buffer] = (data, [var.var for var in self.variables])
        self.program = program.update(
            axes={**program.axes, **{axis.name: axis for axis in own}},
            allocs=(*program.allocs, data),
            buffers={**program.buffers, data: SparseBuffer(data, axes)},
        )


def _names_a_value(stmts: list[Stmt], k: int, buffers: list[Var]) -> bool:
    stmt = stmts[k]
    if not isinstance(stmt, tirx.BufferStore) or stmt.buffer not in set(buffers):
        return False
    is_cell = nodes.as_int(nodes.product(nodes.shape_of(stmt.buffer))) == 1
    is_first = not rewrite.uses([*stmts[:k], stmt.value], [stmt.buffer])
    later = rewrite.written_buffers(stmts[k + 1 :])
    return is_cell and is_first and not later & {stmt.buffer, *rewrite.read_buffers(stmt)}


def _in_versions(program: Program) -> Program:
    """Where a statement replaces all of a buffer, what the buffer held gets its own name."""
    stmts = nodes.statements(program.body)
    for store in stores_of(program):
        number, buffer = store.statement, store.buffer
        is_alone = len(rewrite.find(stmts[number], tirx.BufferStore)) == 1
        earlier = stmts[:number]
        if not (
            is_alone and buffer in rewrite.written_buffers(earlier) and _covers(store, program)
        ):
            continue
        program, old = twin(program, buffer, f"{buffer.name}_before")
        kept = replace(program.buffers[buffer], data=old)
        program = program.update(
            allocs=(*program.allocs, old), buffers={**program.buffers, old: kept}
        )
        stmts[:number] = [rewrite.substitute(stmt, {buffer: old}) for stmt in earlier]
        stmts[number] = _reading(stmts[number], buffer, old)
    return program.update(body=nodes.sequence(stmts))


def _reading(stmt: Stmt, buffer: Var, other: Var) -> Stmt:
    return rewrite.transform(
        stmt, Load, lambda x: nodes.load(other, x.indices) if x.source.same_as(buffer) else x
    )


def _covers(store: Store, program: Program) -> bool:
    """Whether the store sets each element once, and reads no other."""
    sparse, variables = program.buffers.get(store.buffer), store.variables
    if sparse is None or any(isinstance(frame, Expr | Stmt) for frame in store.frames):
        return False
    axes = {var.var: var.axis for var in variables if var.attached_to is None}
    loads = [x for x in rewrite.find(store.stmt, Load) if x.source.same_as(store.buffer)]
    return (
        len(variables) == len(set(store.indices)) == len(sparse.axes)
        and [axes.get(index) for index in store.indices] == list(sparse.axes)
        and all(nodes.same_indices(load.indices, store.indices) for load in loads)
    )
