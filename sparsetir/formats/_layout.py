"""The shape of one piece of a format, apart from its arrays, and the rule that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Var
from sparsetir.errors import ProgramError
from sparsetir.formats._rule import FormatRewriteRule
from sparsetir.ir import Axis, SparseBuffer
from sparsetir.ir.buffer import index_space
from sparsetir.ir.program import Program, Stage, encode

SOURCE, SLOTS = "source", "slots"


@dataclass(frozen=True)
class Level:
    """An axis, whose coordinate times ``scale`` is a term of the coordinate in dimension ``dim``.

    ``dim`` counts back from the columns, at -1. A ``width`` of None is left to the arrays.
    ``divides`` says that ``scale`` divides the dimension, and ``distinct`` that no id repeats.
    """

    name: str
    kind: str
    dim: int
    parent: str | None = None
    width: int | None = None
    scale: int = 1
    divides: bool = True
    distinct: bool = False

    @property
    def indptr(self) -> str | None:
        return f"indptr_{self.name.lower()}" if self.kind.endswith("variable") else None

    @property
    def indices(self) -> str | None:
        return f"indices_{self.name.lower()}" if self.kind.startswith("sparse") else None

    @property
    def count(self) -> str | None:
        """The parameter for the number of positions, in all or under one parent."""
        is_open = self.indptr or (self.indices and self.width is None)
        return f"count_{self.name.lower()}" if is_open else None


ROOT = Level("O", "dense_fixed", -2, width=1, scale=0)


@dataclass(frozen=True)
class PieceLayout:
    """The slots of a tiled piece are all real, and each entry knows its slot.

    In any other, each slot knows its entry, or that it is padding.
    """

    name: str
    levels: tuple[Level, ...]
    idtype: str
    is_tiled: bool = False

    def level(self, name: str) -> Level:
        return next(level for level in self.levels if level.name == name)

    def rule(self, program: Program, buffers: Sequence[str], prefix: str) -> FormatRewriteRule:
        old = matrix_axes(program, buffers[0], -min(level.dim for level in self.levels))
        names = {k - len(old): axis.name for k, axis in enumerate(old)}

        def coordinates(*variables: Expr) -> list[Any]:
            terms = list(zip(self.levels, variables, strict=True))
            return [sum(x * v.scale for v, x in terms if v.dim == dim and v.scale) for dim in names]

        rule = FormatRewriteRule(
            prefix + self.name,
            encode(self._description(old)),
            buffers,
            list(names.values()),
            [level.name for level in self.levels],
            {name: [v.name for v in self.levels if v.dim == dim] for dim, name in names.items()},
            None,
            coordinates,
        )
        rule._distinct = tuple(v.indices for v in self.levels if v.distinct and v.indices)
        if self.is_tiled:
            rule._slots = SLOTS
            return rule
        rule._source = SOURCE.title()
        outputs = rewrite.written_buffers(program.body) & set(program.buffers)
        if any(old[-1] in program.buffers[data].axes for data in outputs):
            rule._distinct += (SOURCE,)
        return rule

    def _description(self, old: Sequence[Axis]) -> Program:
        """Its lengths are the kernel's own, so that no coordinate needs a test."""
        axes: dict[str, Axis] = {}
        params: list[Var] = []
        for level in self.levels:
            count = Var(level.count, self.idtype) if level.count else None
            width = None if level.width is None else nodes.integer(level.width)
            length = old[level.dim].length
            if level.scale > 1:
                length = (length if level.divides else length + (level.scale - 1)) // level.scale
            if level.kind == "dense_variable":
                length = count
            elif level.kind == "dense_fixed" and width is not None:
                length = width
            per_row = width if count is None else count
            axes[level.name] = Axis(
                level.name,
                length,
                axes.get(level.parent or ""),
                nnz=count if level.indptr else None,
                nnz_cols=per_row if level.kind == "sparse_fixed" else None,
                indptr=level.indptr,
                indices=level.indices,
                idtype=self.idtype,
                sorted=not level.indices,
            )
            handle = ir.PointerType(ir.PrimType("void"))
            params += [Var(name, handle) for name in (level.indptr, level.indices) if name]
            params += [] if count is None else [count]
        over = tuple(axes.values())
        types = {"Values": "float32"} | ({} if self.is_tiled else {SOURCE.title(): self.idtype})
        shape = index_space(over, nodes.integer(0))
        data = [nodes.new_buffer(name, shape, dtype) for name, dtype in types.items()]
        return Program(
            Stage.I,
            (*data, *params),
            nodes.nothing(),
            axes=axes,
            buffers={buffer: SparseBuffer(buffer, over) for buffer in data},
            handles={name: name.lower() for name in types},
        )


def matrix_axes(program: Program, name: str, rank: int) -> tuple[Axis, ...]:
    """The axes of a buffer that is stored as CSR, or as CSF if ``rank`` is 3."""
    buffers = {buffer.name: buffer for buffer in program.buffers.values()}
    if name not in buffers:
        known = ", ".join(buffers) or "none"
        raise ProgramError(f"{program.name} has no sparse buffer {name}; it has {known}")
    chain = max((axis.chain for axis in buffers[name].axes), key=len)
    if [axis.kind for axis in chain] != ["dense_fixed", *["sparse_variable"] * (rank - 1)]:
        kinds = ", ".join(axis.kind for axis in buffers[name].axes)
        wanted = "CSR" if rank == 2 else "CSF with three axes"
        raise ProgramError(f"this format replaces {wanted}, but the axes of {name} are {kinds}")
    return chain
