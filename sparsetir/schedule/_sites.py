"""Where a block touches a buffer, and under which conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Block, Expr, Load, Realize, Stmt, Var
from sparsetir.errors import ScheduleError
from sparsetir.schedule import _paths as paths
from sparsetir.schedule._paths import Path
from sparsetir.schedule._shadows import own_reduction


@dataclass(frozen=True, eq=False)
class Use:
    """A load or a store, and the tests in its block that lead to it."""

    node: Any
    tests: tuple[Expr, ...]

    @property
    def is_store(self) -> bool:
        return isinstance(self.node, tirx.BufferStore)


def uses_of(node: Any, buffer: Var, tests: tuple[Expr, ...] = ()) -> Iterator[Use]:
    """The uses under ``node``, but for those in inner blocks."""
    if node is None or isinstance(node, Realize):
        return
    children = rewrite.children(node)
    if isinstance(node, Load | tirx.BufferStore) and children[0].same_as(buffer):
        yield Use(node, tests)
    has_branches = isinstance(node, tirx.IfThenElse) or nodes.is_call(node, "if_then_else")
    for k, child in enumerate(children):
        own: list[Expr] = []
        if k == 1 and (has_branches or isinstance(node, tirx.And)):
            own = nodes.conjuncts(children[0])
        elif k and (has_branches or isinstance(node, tirx.Or)):
            own = [tirx.Not(children[0])]
        yield from uses_of(child, buffer, (*tests, *own))


def users(root: Stmt, buffer: Var) -> list[Path]:
    """The paths to the blocks that themselves touch ``buffer``."""

    def touches(stmt: Stmt) -> bool:
        if not isinstance(stmt, Realize):
            return False
        block = stmt.block
        is_viewed = any(view.source.source.same_as(buffer) for view in block.match_buffers)
        return is_viewed or any(any(uses_of(part, buffer)) for part in (block.init, block.body))

    return list(paths.paths_to(root, touches))


def only_user(path: Path, buffer: Var) -> Path:
    """The path to the one block, at or under the end of ``path``, that touches ``buffer``."""
    found = users(path[-1], buffer)
    if len(found) != 1:
        names = ", ".join(paths.name_of(below[-1]) for below in found)
        raise ScheduleError(f"{buffer.name} is used by several blocks ({names}); choose one")
    return [*path, *found[0][1:]]


def subscript(block: Block, buffer: Var) -> list[Expr]:
    """The one subscript at which a block touches ``buffer``."""
    found = [use.node.indices for part in (block.init, block.body) for use in uses_of(part, buffer)]
    if block.match_buffers:
        raise ScheduleError(f"block {block.name_hint} is tensorized; take this step before that")
    if not found or not all(nodes.same_indices(found[0], other) for other in found):
        raise ScheduleError(f"block {block.name_hint} uses {buffer.name} at several subscripts")
    if rewrite.uses(list(found[0]), defined_in(block)):
        raise ScheduleError(
            f"block {block.name_hint} works out its subscript of {buffer.name} itself, by a "
            "search, a loop or a variable, so no other block can follow it"
        )
    return list(found[0])


def defined_in(block: Block) -> set[Var]:
    """What only the block's own statements can evaluate."""
    found = {*block.alloc_buffers, *rewrite.written_buffers(block)}
    found |= {loop.loop_var for loop in rewrite.loops_in(block)}
    return found | {bind.var for bind in rewrite.find(block, tirx.Bind)}


def block_vars(path: Sequence[Stmt]) -> list[Any]:
    return [it for stmt in path if isinstance(stmt, Realize) for it in stmt.block.iter_vars]


def require_whole_reduction(path: Path) -> None:
    """An init runs where the reduction's variables are 0, so the loops must start there."""
    realize = path[-1]
    zeros = {loop.loop_var: loop.min for loop in paths.loops_of(path)}
    for iter_var, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        first = prover.simplify(rewrite.substitute(value, zeros) - iter_var.dom.min)
        if iter_var.iter_type == nodes.REDUCE and nodes.as_int(first) != 0:
            raise ScheduleError(
                f"block {paths.name_of(realize)} runs only a part of its reduction over "
                f"{iter_var.var.name}; take this step before partitioning it"
            )


def anchors(path: Path) -> list[int]:
    """The depths, outermost first, of the statements around a block that a copy can stand by."""
    depths = range(paths.scope_depth(path), len(path))
    return [depth for depth in depths if isinstance(path[depth], tirx.For | Realize)]


def write_back_anchor(site: Path, length: int, buffer: Var, inputs: set[Var]) -> int:
    """The outermost place for a block that updates ``buffer`` instead of the one at ``site``.

    It stands outside the block at ``site[length - 1]``, and reads ``inputs``.
    """
    reducing = own_reduction(site)
    for depth in anchors(site[:length]):
        if any(paths.is_under(site[:depth], loop) for loop in reducing):
            break
        others = paths.rebuilt(site[depth:], nodes.nothing())
        written = rewrite.written_buffers(site[depth])
        needs = inputs | rewrite.read_buffers(_control(site[depth:]))
        if not rewrite.uses(others, [buffer]) and not needs & written:
            return depth
    raise ScheduleError(
        f"the loops of block {paths.name_of(site[-1])} also use {buffer.name}, or change its "
        "subscript, so its updates cannot wait for a write-back"
    )


def read_anchor(site: Path, length: int, inputs: set[Var]) -> int:
    """The outermost place at which ``inputs`` hold what the block at ``site`` will read."""
    for depth in anchors(site[:length]):
        needs = inputs | rewrite.read_buffers(_control(site[depth:]))
        if not (changed := needs & rewrite.written_buffers(site[depth])):
            return depth
    names = ", ".join(sorted(str(buffer.name) for buffer in changed))
    raise ScheduleError(f"block {paths.name_of(site[length - 1])} also writes {names}")


def _control(path: Path) -> list[Expr]:
    """The bounds, tests and bindings along a path."""
    own = [child for stmt in path for child in rewrite.children(stmt)]
    binds = [child.value for child in own if isinstance(child, tirx.Bind)]
    return [*binds, *(child for child in own if isinstance(child, Expr))]
