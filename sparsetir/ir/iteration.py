"""Sparse iterations, and their form inside a PrimFunc.

A Python subclass of ``Stmt`` does not survive TVM's passes. So an iteration is stored as a block
with no loops around it, whose variables are the coordinates and whose annotation lists the axes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsetir._tvm import nodes
from sparsetir._tvm.nodes import Block, Realize, Stmt, Var
from sparsetir.errors import ProgramError
from sparsetir.ir.axis import Axis

ITERATION_KEY = "sparse_iteration"


@dataclass(frozen=True, eq=False)
class SpIterVar:
    """A coordinate of ``axis``.

    ``fused`` says that it shares one loop with the variable before it. ``attached_to`` is the
    axis whose coordinate names the row to walk, where ``T.attach`` gave one.
    """

    var: Var
    axis: Axis
    is_reduction: bool
    fused: bool = False
    attached_to: Axis | None = None

    @property
    def name(self) -> str:
        return str(self.var.name)

    @property
    def needs(self) -> Axis | None:
        """The axis whose variable must be in scope before this one."""
        return self.attached_to or self.axis.parent

    def __repr__(self) -> str:
        return f"SpIterVar({self.name}: {self.axis.name}, {'R' if self.is_reduction else 'S'})"


@dataclass(frozen=True, eq=False)
class SparseIteration:
    """A visit of the stored points of some axes."""

    name: str
    sp_iter_vars: tuple[SpIterVar, ...]
    body: Stmt
    init: Stmt | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)
    alloc_buffers: tuple[Var, ...] = ()

    def __repr__(self) -> str:
        return f"SparseIteration({self.name!r}, {list(self.sp_iter_vars)})"


def is_iteration(stmt: object) -> bool:
    return isinstance(stmt, Realize) and ITERATION_KEY in stmt.block.annotations


def describe_vars(variables: Iterable[SpIterVar]) -> list[list[Any]]:
    """The annotation that marks a block as an iteration over these variables."""
    return [[v.axis.name, v.fused, v.attached_to.name if v.attached_to else ""] for v in variables]


def encode_iteration(iteration: SparseIteration) -> Realize:
    variables = iteration.sp_iter_vars
    block = Block(
        [
            nodes.block_var(v.var, v.axis.length, nodes.REDUCE if v.is_reduction else nodes.SPATIAL)
            for v in variables
        ],
        [],
        [],
        iteration.name,
        iteration.body,
        iteration.init,
        list(iteration.alloc_buffers),
        annotations={**iteration.annotations, ITERATION_KEY: describe_vars(variables)},
    )
    return Realize([nodes.integer(0, nodes.dtype_of(v.var)) for v in variables], True, block)


def decode_iteration(realize: Realize, axes: Mapping[str, Axis]) -> SparseIteration:
    block = realize.block
    annotations = {str(key): value for key, value in block.annotations.items()}
    variables = tuple(
        SpIterVar(it.var, axes[axis], it.iter_type == nodes.REDUCE, bool(fused), axes.get(attached))
        for it, (axis, fused, attached) in zip(
            block.iter_vars, annotations.pop(ITERATION_KEY), strict=True
        )
    )
    buffers = tuple(block.alloc_buffers)
    return SparseIteration(
        str(block.name_hint), variables, block.body, block.init, annotations, buffers
    )


def parent_var(var: SpIterVar, before: Sequence[SpIterVar]) -> SpIterVar | None:
    """The variable that ``var`` hangs from: the last of its axis among those ``before`` it."""
    return next((other for other in reversed(before) if other.axis is var.needs), None)


def parent_vars(variables: Sequence[SpIterVar]) -> dict[SpIterVar, SpIterVar | None]:
    return {var: parent_var(var, variables[:k]) for k, var in enumerate(variables)}


def fused_groups(variables: Sequence[SpIterVar]) -> list[list[SpIterVar]]:
    """The variables, grouped by the loop that they share."""
    groups: list[list[SpIterVar]] = []
    for var in variables:
        if var.fused:
            groups[-1].append(var)
        else:
            groups.append([var])
    return groups


def check_order(variables: Sequence[SpIterVar], enclosing: Sequence[SpIterVar]) -> None:
    """Refuses a child before its parent, and a fusion of anything but parent and child."""
    for k, var in enumerate(variables):
        axis, needs = var.axis, var.needs
        if needs is not None and parent_var(var, [*enclosing, *variables[:k]]) is None:
            raise ProgramError(
                f"axis {axis.name} comes before its parent {needs.name}; list {needs.name} "
                "first, here or in an enclosing iteration"
            )
        if var.fused and (k == 0 or var.attached_to or axis.parent is not variables[k - 1].axis):
            raise ProgramError(
                f"only a parent and its child can be fused, and {axis.name} is not a child of "
                f"{variables[k - 1].axis.name}"
            )
