"""Emits the backward function: one iteration for each read of a buffer that needs a gradient."""

from collections.abc import Sequence

from tvm import tirx

from sparsetir._autodiff.checks import reducer_of, require_finished_reads, require_separable
from sparsetir._autodiff.derivatives import depends_on, terms
from sparsetir._autodiff.flattening import flattened, twin
from sparsetir._autodiff.stores import Store, stores_of
from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.errors import ProgramError
from sparsetir.ir import SparseIteration, SpIterVar
from sparsetir.ir.iteration import encode_iteration
from sparsetir.ir.program import Program, Stage


def backward(program: Program, wrt: Sequence[str], outputs: Sequence[str]) -> Program:
    program.require("grad", Stage.I)
    written = rewrite.written_buffers(program.body)
    inputs, results = _named(program, wrt, "wrt"), _named(program, outputs, "outputs")
    for buffer in inputs:
        if buffer in written:
            raise ProgramError(f"{program.name} writes {buffer.name}, so it cannot be in wrt")
    for buffer in results:
        if buffer not in written:
            raise ProgramError(f"{program.name} never writes the output {buffer.name}")
    return _Backward(flattened(program), inputs, results).program


def _named(program: Program, names: Sequence[str], label: str) -> list[Var]:
    buffers = [param for param in program.params if nodes.is_buffer(param)]
    known = {program.handle_of(b): b for b in buffers} | {str(b.name): b for b in buffers}
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known or "float" not in nodes.dtype_of(known[name]):
            floats = ", ".join(b.name for b in buffers if "float" in nodes.dtype_of(b))
            raise ProgramError(
                f"{label} names {name!r}, which is none of the float buffers {floats}"
            )
    if not names or len({known[name] for name in names}) < len(names):
        raise ProgramError(f"{label} must name at least one buffer, and each only once")
    return [known[name] for name in names]


class _Backward:
    def __init__(self, program: Program, inputs: list[Var], results: list[Var]) -> None:
        self.program, self.stores = program, stores_of(program)
        require_finished_reads(self.stores, program)
        self.active = self._active(inputs, results)
        self.labels: set[str] = set()
        self.stmts: list[Stmt] = []
        self.seeds = {buffer: self._parameter(buffer) for buffer in results}
        self.gradients = {buffer: self._parameter(buffer) for buffer in inputs}
        self.ties: dict[Var, Var] = {}
        self.peaks: dict[Var, Var] = {}
        # A buffer's readers all write buffers that are finished later, and so come first here.
        finished = dict.fromkeys(store.buffer for store in reversed(self.stores))
        for buffer in [*(b for b in finished if b in self.active), *inputs]:
            self._gather_gradient(buffer)
        body = nodes.sequence([*self._recomputed(results), *self.stmts])
        self.program = self.program.update(
            body=body,
            allocs=tuple(buffer for buffer in self.program.allocs if rewrite.uses(body, [buffer])),
            attrs={**program.attrs, "global_symbol": f"{program.name}_grad"},
        )

    def _active(self, inputs: list[Var], results: list[Var]) -> set[Var]:
        """The buffers on a way from an input to a result."""
        varied, needed = set(inputs), set(results)
        for store in self.stores:
            if depends_on(store.value, varied):
                varied.add(store.buffer)
        for store in reversed(self.stores):
            if store.buffer in needed:
                needed |= {buffer for buffer in varied if depends_on(store.value, {buffer})}
        return varied & needed

    def _parameter(self, model: Var) -> Var:
        if f"d{model.name}" in self.program.names():
            raise ProgramError(f"grad needs the name d{model.name}, which is taken")
        program, data = twin(self.program, model, f"d{model.name}")
        handle = nodes.fresh_name(f"d{program.handle_of(model)}", program.names() | {data.name})
        handles = {**program.handles, data.name: handle}
        self.program = program.update(params=(*program.params, data), handles=handles)
        return data

    def _temporary(self, model: Var, name: str, dtype: str | None = None) -> Var:
        program, data = twin(self.program, model, name, dtype)
        self.program = program.update(allocs=(*program.allocs, data))
        return data

    def _label(self, name: str) -> str:
        return nodes.fresh_name(name, self.labels)

    def _gather_gradient(self, buffer: Var) -> None:
        readers = [
            s for s in self.stores if s.buffer in self.active and depends_on(s.value, {buffer})
        ]
        if buffer in self.seeds and not readers:
            self.gradients[buffer] = self.seeds[buffer]
        else:
            if buffer not in self.gradients:
                self.gradients[buffer] = self._temporary(buffer, f"{buffer.name}_grad")
            self._fill(self.gradients[buffer], self.seeds.get(buffer))
        for store in readers:
            self._propagate(store, buffer)
        writers = [store for store in self.stores if store.buffer.same_as(buffer)]
        is_active = [depends_on(store.value, self.active) for store in writers]
        if reducer_of(writers, self.program, is_active) != "sum":
            self._find_peaks(buffer, writers)
            self._count_ties(
                buffer, [s for s, counts in zip(writers, is_active, strict=True) if counts]
            )

    def _fill(self, buffer: Var, source: Var | None) -> None:
        sparse = self.program.buffers.get(buffer)
        if sparse is not None and nodes.as_int(sparse.extra_storage) != 0:
            raise ProgramError(
                f"grad cannot give {buffer.name}, as no axis covers its extra storage"
            )
        types = [axis.index_dtype for axis in sparse.axes] if sparse else []
        types = types or [nodes.wider(nodes.dtype_of(size)) for size in nodes.shape_of(buffer)]
        indices = [Var(f"i{dim}", dtype) for dim, dtype in enumerate(types)]
        zero = tirx.const(0, nodes.dtype_of(buffer))
        body = nodes.store(buffer, indices, zero if source is None else nodes.load(source, indices))
        if sparse is None:
            for index, size in reversed(list(zip(indices, nodes.shape_of(buffer), strict=True))):
                body = nodes.loop(index, size, body)
        else:
            variables = tuple(
                SpIterVar(x, axis, False) for x, axis in zip(indices, sparse.axes, strict=True)
            )
            body = encode_iteration(
                SparseIteration(self._label(f"{buffer.name}_start"), variables, body)
            )
        self.stmts.append(body)

    def _find_peaks(self, buffer: Var, writers: list[Store]) -> None:
        """The forward pass may have rounded otherwise, and then no value would equal its result.

        The test keeps this pass scalar, like those that compare with it.
        """
        peak = self.peaks[buffer] = self._temporary(buffer, f"{buffer.name}_peak")
        self._fill(peak, None)
        for store in writers:
            stmt = rewrite.substitute(store.stmt, {buffer: peak})
            stmt = nodes.guarded([tirx.EQ(store.value, store.value)], stmt)
            self.stmts.append(store.around(stmt, self._label(f"{store.name}_peak")))

    def _wins(self, store: Store) -> Expr:
        """Whether the store's value is the max or min that its element ends with."""
        value = nodes.cast(store.value, nodes.dtype_of(store.buffer))
        return tirx.EQ(value, nodes.load(self.peaks[store.buffer], store.indices))

    def _count_ties(self, buffer: Var, writers: list[Store]) -> None:
        ties = self.ties[buffer] = self._temporary(buffer, f"{buffer.name}_ties", "int32")
        self._fill(ties, None)
        for store in writers:
            count = nodes.store(ties, store.indices, nodes.load(ties, store.indices) + 1)
            label = self._label(f"{store.name}_ties")
            self.stmts.append(store.around(nodes.guarded([self._wins(store)], count), label))

    def _propagate(self, store: Store, buffer: Var) -> None:
        gradient, tests = self.gradients[buffer], []
        seed = nodes.load(self.gradients[store.buffer], store.indices)
        if store.buffer in self.ties:
            count = tirx.max(nodes.load(self.ties[store.buffer], store.indices), 1)
            seed, tests = seed / nodes.cast(count, nodes.dtype_of(seed)), [self._wins(store)]
        try:
            found = list(terms(store.value, nodes.cast(seed, nodes.dtype_of(store.value)), buffer))
        except ProgramError as error:
            raise store.refusal(str(error)) from None
        for load, own, value in found:
            added = nodes.store(gradient, load.indices, nodes.load(gradient, load.indices) + value)
            label = self._label(f"{store.name}_{gradient.name}")
            self.stmts.append(store.around(nodes.guarded([*tests, *own], added), label))

    def _recomputed(self, results: list[Var]) -> list[Stmt]:
        """The forward statements whose values the gradients read, but for the results."""
        needed = rewrite.used_vars(self.stmts)
        stmts: list[Stmt] = []
        for store in reversed(self.stores):
            if store.buffer in needed and store.buffer not in set(results):
                require_separable(store, self.stores, self.program)
                needed |= rewrite.read_buffers(store.inputs)
                stmts.insert(0, store.around(store.stmt, self._label(store.name)))
        return stmts
