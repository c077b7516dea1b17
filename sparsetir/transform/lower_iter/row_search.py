"""The blocks that find the row of each entry, for loops that are fused over entries."""

from collections.abc import Callable

from tvm import tirx

from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Block, Expr, Realize, Stmt, Var
from sparsetir.ir import Axis, SparseBuffer
from sparsetir.ir.buffer import index_space
from sparsetir.transform.lower_iter.structure import Structure, flat_path
from sparsetir.transform.regions import with_inferred_regions


def bisect(low: Var, high: Var, count: Expr, comes_before: Callable[[Expr], Expr]) -> Stmt:
    """Leaves in ``low`` the first of ``0..count`` for which ``comes_before`` is false."""
    lo, hi = nodes.load(low, [0]), nodes.load(high, [0])
    middle = lo + (hi - lo) // 2
    step = tirx.IfThenElse(
        comes_before(middle), nodes.store(low, [0], middle + 1), nodes.store(high, [0], middle)
    )
    start = [nodes.store(low, [0], nodes.integer(0)), nodes.store(high, [0], count)]
    return nodes.sequence([*start, tirx.While(lo < hi, step)])


def scalar(name: str, dtype: str) -> Var:
    return nodes.new_buffer(name, [1], dtype, "local")


class RowSearches:
    """Holds one buffer ``mid_{k}`` for each axis whose rows are asked for."""

    def __init__(self, structure: Structure, taken: set[str]) -> None:
        self.structure, self._taken = structure, taken
        self.buffers: dict[Axis, SparseBuffer] = {}

    def parent_offset(self, axis: Axis, offset: Expr) -> Expr:
        if axis not in self.buffers:
            name = nodes.fresh_name(f"mid_{len(self.buffers)}", self._taken)
            dtype = nodes.wider(*(member.index_dtype for member in axis.chain))
            data = nodes.new_buffer(name, index_space(axis.chain, nodes.integer(0)), dtype)
            self.buffers[axis] = SparseBuffer(data, axis.chain)
        return nodes.load(self.buffers[axis].data, flat_path(axis, offset))

    def blocks(self) -> list[Stmt]:
        return [self._block(k, axis) for k, axis in enumerate(self.buffers)]

    def domains(self) -> dict[str, tuple[Expr, Expr]]:
        return {
            buffer.name: (nodes.integer(0), axis.chain[-2].positions - 1)
            for axis, buffer in self.buffers.items()
        }

    def _block(self, number: int, axis: Axis) -> Stmt:
        parent, rows = axis.chain[-2], self.buffers[axis].data
        entry, v_entry = Var("entry", axis.index_dtype), Var("v_entry", axis.index_dtype)
        low, high = (scalar(name, nodes.dtype_of(rows)) for name in ("low", "high"))

        def ends_before(row: Expr) -> Expr:
            return self.structure.start(axis, flat_path(parent, row + 1)) <= v_entry

        found = nodes.store(rows, flat_path(axis, v_entry), nodes.load(low, [0]))
        block = Block(
            [nodes.block_var(v_entry, axis.positions)],
            [],
            [],
            f"binary_search_block_{number}_0",
            nodes.sequence([bisect(low, high, parent.positions, ends_before), found]),
            alloc_buffers=[low, high],
            annotations={"preprocess": True},
        )
        return nodes.loop(
            entry, axis.positions, Realize([entry], True, with_inferred_regions(block))
        )
