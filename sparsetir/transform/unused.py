"""Drops the parameters that a function does not use."""

from dataclasses import replace

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Var
from sparsetir.ir import Axis
from sparsetir.ir.axis import DROPPED
from sparsetir.ir.program import Program, Stage


def remove_unused_args(program: Program) -> Program:
    used = rewrite.used_vars(program.body)
    needed = _implied_arrays(program, used)
    used |= {param for param in program.params if program.handle_of(param) in needed}
    buffers = {data: buffer for data, buffer in program.buffers.items() if data in used}
    over = [axis for buffer in buffers.values() for axis in buffer.axes]
    live = {member for axis in (*over, *_walked(program)) for member in axis.chain}
    handles = {program.handle_of(param) for param in program.params if param in used}
    live |= {m for a in program.axes.values() if handles & {a.indptr, a.indices} for m in a.chain}
    used |= _sizes(program, used, live)

    def kept(handle: str | None) -> str | None:
        return handle if handle is None or handle in handles else DROPPED

    axes: dict[Axis | None, Axis] = {}
    for axis in program.axes.values():
        if axis in live:
            indptr, indices = kept(axis.indptr), kept(axis.indices)
            axes[axis] = replace(axis, parent=axes.get(axis.parent), indptr=indptr, indices=indices)
    return program.update(
        params=tuple(param for param in program.params if param in used),
        allocs=tuple(buffer for buffer in program.allocs if buffer in used),
        axes={axis.name: axis for axis in axes.values()},
        buffers={
            data: replace(buffer, axes=tuple(axes[axis] for axis in buffer.axes))
            for data, buffer in buffers.items()
        },
        searched=program.searched & {a.name for a in axes.values() if a.indices != DROPPED},
    )


def _walked(program: Program) -> list[Axis]:
    return [var.axis for iteration in program.iterations() for var in iteration.sp_iter_vars]


def _implied_arrays(program: Program, used: set[Var]) -> set[str | None]:
    """The index arrays that the remaining lowering will read."""
    if program.stage == Stage.III:
        return set()
    over = [a for data, buffer in program.buffers.items() if data in used for a in buffer.axes]
    axes = [member for axis in (*over, *_walked(program)) for member in axis.chain]
    arrays = {axis.indptr for axis in axes}
    return arrays | {axis.indices for axis in axes} if program.stage == Stage.I else arrays


def _sizes(program: Program, used: set[Var], axes: set[Axis]) -> set[Var]:
    """The variables in the declarations that remain."""
    sizes = [size for axis in axes for size in (axis.length, axis.nnz, axis.nnz_cols)]
    for buffer in filter(nodes.is_buffer, used):
        sizes += [*nodes.shape_of(buffer), *program.domains.get(buffer.name, ())]
        if sparse := program.buffers.get(buffer):
            sizes += [sparse.extra_storage, sparse.default_value]
    return rewrite.used_vars([size for size in sizes if size is not None])
