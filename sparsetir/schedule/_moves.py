"""Moves the block that fills or empties a cache into the loops of the block that uses it."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Block, Realize, Stmt, Var
from sparsetir.analysis.order import carriers
from sparsetir.errors import ScheduleError
from sparsetir.ir.program import Program
from sparsetir.schedule import _paths as paths
from sparsetir.schedule import _sites as sites
from sparsetir.schedule._caches import write_back_nest
from sparsetir.schedule._paths import Path
from sparsetir.schedule._shadows import shadow_of
from sparsetir.transform.reduction import COPY_KEY, REGION_KEY


def followed(program: Program, path: Path, target: Path, fills: bool) -> Var | None:
    """The buffer whose other user, under ``target``, the block can follow point by point.

    That is the cache which it fills or empties, or the result to which it is an epilogue.
    """
    block = path[-1].block
    written = rewrite.written_buffers(block)
    candidates = written if fills else rewrite.read_buffers(block) - written
    keyed = [buffer for buffer in candidates if _is_keyed(block, buffer)]
    if COPY_KEY in block.annotations and REGION_KEY not in block.annotations:
        return next((b for b in keyed if b.name == block.annotations[COPY_KEY]), None)
    produced = set() if fills else candidates & rewrite.written_buffers(target[-1])
    if len(produced) != 1 or not produced <= set(keyed):
        return None
    (buffer,) = produced
    return buffer if _is_epilogue(program, path, buffer) else None


def _is_keyed(block: Block, buffer: Var) -> bool:
    """Whether the block's one subscript of ``buffer`` consists of its own variables."""
    found = [use.node.indices for use in sites.uses_of(block.body, buffer)]
    if not found or not all(nodes.same_indices(found[0], other) for other in found):
        return False
    keys = [index for index in found[0] if nodes.as_int(index) != 0]
    own = {it.var for it in block.iter_vars}
    return len(keys) == len(own) and set(keys) == own and not rewrite.blocks_in(block)


def _is_epilogue(program: Program, path: Path, buffer: Var) -> bool:
    """Whether the block visits, in any order, just the elements that one other block sets."""
    block = path[-1].block
    others = [p for p in sites.users(program.body, buffer) if not p[-1].same_as(path[-1])]
    extents = [(it.var, it.dom.extent) for it in block.iter_vars]
    if len(others) != 1 or any(varying for _, varying in carriers(program, block.body, extents)):
        return False
    site = others[0]
    if any(it.iter_type == nodes.REDUCE for it in block.iter_vars) or site[-1].block.match_buffers:
        return False
    common = sum(a.same_as(b) for a, b in zip(path, site, strict=False))
    try:
        own, theirs = (
            shadow_of(p[common:], sites.subscript(p[-1].block, buffer), once=True).box()
            for p in (path, site)
        )
    except ScheduleError:
        return False
    return own is not None and theirs is not None and nodes.same_indices(own, theirs)


def move_copy(
    program: Program, path: Path, target: Path, cache: Var, fills: bool, unit_loops: bool
) -> Program:
    copy, loop = path[-1].block, target[-1]
    site = _site(program, path, target, cache, fills)
    own = sites.subscript(copy, cache)
    theirs = dict(zip(own, sites.subscript(site[-1].block, cache), strict=True))
    below = site[len(target) :]
    if isinstance(below[0], tirx.SeqStmt):
        below = below[1:]
    if not fills:
        _require_finished(path, site, len(target), cache)
    loops = shadow_of(below, [theirs[it.var] for it in copy.iter_vars], once=not fills)
    if fills:
        nest = loops.by_dimension(unit_loops).around(copy)
    else:
        nest = write_back_nest(program, loops, copy, unit_loops)
    _require_visible(program, nest, target)
    old, new = _own_nest(path), site[: len(site) - len(below) + 1]
    _require_no_conflict(old, new, nest, cache)

    beside = nodes.sequence([nest, below[0]] if fills else [below[0], nest])
    program = paths.edited(program, new, beside)
    stale = rewrite.path_to(program.body, old[-1].same_as)
    if not stale:
        raise ScheduleError(f"loop {loop.loop_var.name} belongs to block {copy.name_hint} itself")
    return paths.edited(program, stale, nodes.nothing())


def _site(program: Program, path: Path, target: Path, cache: Var, fills: bool) -> Path:
    """The block that reads the cache, or the last that writes it."""
    name, loop = paths.name_of(path[-1]), target[-1]
    others = [p for p in sites.users(program.body, cache) if not p[-1].same_as(path[-1])]
    for other in others:
        if not paths.is_under(other, loop):
            raise ScheduleError(
                f"block {paths.name_of(other[-1])} uses {cache.name}, but is not under loop "
                f"{loop.loop_var.name}"
            )
    blocks = [other[-1].block for other in others]
    # Besides the update, a write-back's cache may have the block of a decomposed init.
    is_plain = len(others) == 1 or (
        not fills and len(others) == 2 and cache not in rewrite.read_buffers(blocks[0])
    )
    if not is_plain:
        raise ScheduleError(f"{len(others)} blocks use {cache.name}, so {name} cannot follow one")
    return others[-1]


def _require_finished(path: Path, site: Path, depth: int, cache: Var) -> None:
    """Each step of a loop that a write-back enters must finish elements of its own."""
    whole = shadow_of(site, sites.subscript(site[-1].block, cache), once=False)
    used, realize = rewrite.used_vars(whole.values), site[-1]
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    keys = rewrite.used_vars(sites.subscript(realize.block, cache))
    others = rewrite.used_vars([value for it, value in pairs if it.var not in keys])
    for loop in (stmt for stmt in site[:depth] if isinstance(stmt, tirx.For)):
        is_reduction = loop.loop_var in others or loop.loop_var not in used
        is_entered = not paths.is_under(path, loop)
        if is_reduction and is_entered and nodes.as_int(loop.extent) != 1:
            raise ScheduleError(
                f"{cache.name} is not finished inside loop {loop.loop_var.name}, which is a "
                "reduction; choose a loop outside it, or rfactor it first"
            )


def _require_visible(program: Program, nest: Stmt, target: Path) -> None:
    visible = {it.var for it in sites.block_vars(target)}
    visible |= {buffer for s in target if isinstance(s, Block) for buffer in s.alloc_buffers}
    moved = rewrite.blocks_in(nest)[0]
    for realize in rewrite.blocks_in(program.body):
        own = {*(it.var for it in realize.block.iter_vars), *realize.block.alloc_buffers}
        if paths.name_of(realize) != paths.name_of(moved) and rewrite.uses(nest, own - visible):
            raise ScheduleError(
                f"block {paths.name_of(moved)} cannot leave block {paths.name_of(realize)}; make "
                "the cache on that block instead"
            )


def _own_nest(path: Path) -> Path:
    """The path to the outermost statement that holds nothing but the block."""
    while len(path) > 1 and isinstance(path[-2], tirx.For | tirx.IfThenElse):
        if len(rewrite.substatements(path[-2])) > 1:
            break
        path = path[:-1]
    return path


def _require_no_conflict(old: Path, new: Path, nest: Stmt, cache: Var) -> None:
    """Looks at all that runs between the block's old place and its new one."""
    shared = sum(a.same_as(b) for a, b in zip(old, new, strict=False))
    passed = old[shared - 1]
    if isinstance(passed, tirx.SeqStmt) and shared < min(len(old), len(new)):
        ends = [
            k for k, s in enumerate(passed.seq) if paths.is_under([old[shared], new[shared]], s)
        ]
        passed = nodes.sequence(list(passed.seq)[ends[0] : ends[-1] + 1])
    passed = rewrite.replace(passed, old[-1], nodes.nothing())
    clashes = rewrite.read_buffers(nest) & rewrite.written_buffers(passed)
    clashes |= rewrite.written_buffers(nest) & rewrite.used_vars(passed)
    if clashes := clashes - {cache}:
        moved: Realize = rewrite.blocks_in(nest)[0]
        raise ScheduleError(
            f"block {paths.name_of(moved)} would pass another use of "
            f"{', '.join(sorted(str(buffer.name) for buffer in clashes))}"
        )
