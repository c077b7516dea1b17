"""Caches with a buffer's own shape, for reads at several subscripts or in several blocks."""

from collections.abc import Sequence

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Load, Realize, Stmt, Var
from sparsetir.errors import ScheduleError
from sparsetir.ir.program import Program
from sparsetir.schedule import _paths as paths
from sparsetir.schedule import _sites as sites
from sparsetir.schedule._caches import inherited, keyed_block, new_cache
from sparsetir.schedule._paths import Path
from sparsetir.schedule._stock_checks import require_dense_buffer
from sparsetir.transform.preprocess import PREPROCESS_KEY
from sparsetir.transform.reduction import COPY_KEY, REGION_KEY


def cache_region(
    program: Program, readers: Sequence[Path], buffer: Var, scope: str
) -> tuple[Program, str]:
    require_dense_buffer(program, buffer)
    first = readers[0]
    for reader in readers:
        if any(inner.block.match_buffers for inner in rewrite.blocks_in(reader[-1])):
            raise ScheduleError(f"block {paths.name_of(reader[-1])} is tensorized; cache earlier")
    anchor, start = _anchor(readers, buffer)
    shape = nodes.shape_of(buffer)
    keys = [nodes.block_var(Var(f"v{k}", nodes.dtype_of(n)), n) for k, n in enumerate(shape)]
    cache = new_cache(program, f"{buffer.name}_{scope}", keys, buffer, scope)
    element = [it.var for it in keys]
    marks = {**inherited(first, PREPROCESS_KEY), COPY_KEY: cache.name, REGION_KEY: True}
    body = nodes.store(cache, element, nodes.load(buffer, element))

    fixed = _fixed_indices(readers, anchor, buffer)
    counters = {k: Var(f"ax{k}", it.var.ty) for k, it in enumerate(keys) if k not in fixed}
    values = [
        nodes.cast({**fixed, **counters}[k], nodes.dtype_of(v)) for k, v in enumerate(element)
    ]
    copy: Stmt = Realize(values, True, keyed_block(cache.name, keys, body, marks))
    for k, counter in reversed(counters.items()):
        copy = nodes.loop(counter, shape[k], copy)

    parts = nodes.statements(anchor[-1])
    for reader in readers:
        for k, part in enumerate(parts):
            if below := rewrite.path_to(part, lambda s, r=reader: s.same_as(r[-1])):  # type: ignore[misc]
                parts[k] = paths.rewritten(below, rewrite.substitute(reader[-1], {buffer: cache}))
    new = nodes.sequence([*parts[:start], copy, *parts[start:]])
    return paths.edited(program, anchor, new, [cache]), str(cache.name)


def _anchor(readers: Sequence[Path], buffer: Var) -> tuple[Path, int]:
    """The outermost statement in which the copy can lead all readers, and its place in it."""
    first = readers[0]
    common = [s for s in first if all(paths.is_under(reader, s) for reader in readers)]
    for depth in range(min(map(paths.scope_depth, readers)), len(common)):
        if isinstance(common[depth], nodes.Block):
            continue
        parts = nodes.statements(common[depth])
        held = [k for k, s in enumerate(parts) if any(paths.is_under(r, s) for r in readers)]
        if buffer not in rewrite.written_buffers(parts[held[0] : held[-1] + 1]):
            return common[: depth + 1], held[0]
    raise ScheduleError(f"{buffer.name} is written while it is read; cache_inplace caches that")


def _fixed_indices(readers: Sequence[Path], anchor: Path, buffer: Var) -> dict[int, Expr]:
    """The dimensions that all readers index by one variable of an enclosing block."""
    loads = [x for r in readers for x in rewrite.find(r[-1], Load) if x.source.same_as(buffer)]
    outer = {it.var: it.dom.extent for it in sites.block_vars(anchor[:-1])}
    return {
        dim: index
        for dim, index in enumerate(loads[0].indices if loads else ())
        if nodes.same_index(outer.get(index, 0), nodes.shape_of(buffer)[dim])
        and all(load.indices[dim].same_as(index) for load in loads)
    }
