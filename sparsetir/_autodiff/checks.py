"""Refuses a program in which the order of the points matters to the values."""

from collections.abc import Sequence

from tvm import tirx

from sparsetir._autodiff.stores import Store
from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Load, Var
from sparsetir.analysis.order import carriers
from sparsetir.ir import SparseIteration
from sparsetir.ir.program import Program


def require_finished_reads(stores: Sequence[Store], program: Program) -> None:
    """Then each statement can run over all its points alone, and later on read the same."""
    for k, reader in enumerate(stores):
        for load in rewrite.find(reader.inputs, Load):
            for position, writer in enumerate(stores):
                if not writer.buffer.same_as(load.source):
                    continue
                if position >= k or not _same_point(writer, reader, load, program):
                    raise reader.refusal(f"it reads {load.source.name} before that is finished")


def require_separable(store: Store, stores: Sequence[Store], program: Program) -> None:
    """A store that runs again, over all its points at once, must leave what it left before."""
    writers = [other for other in stores if other.buffer.same_as(store.buffer)]
    if writers[0].update is not None:
        raise store.refusal(f"it builds on what {store.buffer.name} held before; give it a T.init")
    for other in writers[writers.index(store) + 1 :]:
        reducers = {s.update and s.update.reducer for s in (store, other)}
        commute = len(reducers) == 1 and None not in reducers
        if not commute and not _same_point(store, other, other.stmt, program):
            raise store.refusal(f"several points may set one element of {store.buffer.name}")


def _same_point(writer: Store, reader: Store, load: Expr, program: Program) -> bool:
    """Whether, in the loops that they share, the two meet only within one step."""
    shared = [a for a, b in zip(writer.frames, reader.frames, strict=False) if a is b]
    pairs = zip(writer.indices, load.indices, strict=True)
    common = [a if a.same_as(b) else None for a, b in pairs]
    return all(var in _told_apart(writer, common, program) for var in _counters(shared))


def _counters(frames: Sequence[object]) -> list[Var]:
    loops = [frame.loop_var for frame in frames if isinstance(frame, tirx.For)]
    return loops + [v.var for f in frames if isinstance(f, SparseIteration) for v in f.sp_iter_vars]


def _told_apart(store: Store, indices: Sequence[Expr | None], program: Program) -> set[Var]:
    """A coordinate may repeat, so a sparse variable needs the buffer's own axis."""
    sparse = program.buffers.get(store.buffer)
    axes = sparse.axes if sparse else [None] * len(indices)
    repeating = {var.var: var.axis for var in store.variables if var.axis.is_sparse}
    return {
        index
        for index, axis in zip(indices, axes, strict=True)
        if isinstance(index, Var) and repeating.get(index, axis) is axis
    }


def reducer_of(writers: Sequence[Store], program: Program, is_active: Sequence[bool]) -> str:
    """Checks that a buffer is set once, and then only updated in one way."""
    reducers = {update.reducer for store in writers if (update := store.update)}
    for k, store in enumerate(writers):
        name, update = store.buffer.name, store.update
        if update is not None and (update.reducer == "product" or len(reducers) > 1):
            raise store.refusal(
                f"{name} must be reduced by sums alone, by max alone or by min alone"
            )
        if update is not None and writers[0].update is not None:
            raise store.refusal(f"it builds on what {name} held before; give it a T.init")
        if update is not None:
            continue
        earlier = zip(writers[:k], is_active, strict=False)
        if any(active and not _exclude(other, store) for other, active in earlier):
            raise store.refusal(f"it overwrites a part of {name}; store to another buffer")
        later = [other for other in writers[k + 1 :] if other.statement == store.statement]
        is_reset = any(
            other.update and not _same_point(store, other, other.stmt, program) for other in later
        )
        if is_reset or (is_active[k] and not _is_injective(store, program)):
            raise store.refusal(f"several points may set one element of {name}")
    return next(iter(reducers), "sum")


def _exclude(first: Store, second: Store) -> bool:
    """Whether two stores set one element, in the two branches of a test."""
    tests = [[f for f in store.frames if isinstance(f, Expr)] for store in (first, second)]
    is_apart = any(isinstance(b, tirx.Not) and b.a.same_as(a) for a in tests[0] for b in tests[1])
    return is_apart and nodes.same_indices(first.indices, second.indices)


def _is_injective(store: Store, program: Program) -> bool:
    extents = [(var.var, var.axis.length) for var in store.variables]
    extents += [(f.loop_var, f.min + f.extent) for f in store.frames if isinstance(f, tirx.For)]
    carrying = {var for _, found in carriers(program, store.stmt, extents) for var in found}
    carrying |= {var.var for var in store.variables if var.axis.is_sparse}
    return not carrying - _told_apart(store, store.indices, program)
