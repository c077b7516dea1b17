"""Moves each init out of its reduction's loops, where an empty row would never run it."""

from tvm import tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.analysis.accesses import outputs_of
from sparsetir.errors import ScheduleError

_INIT_KEY = "sparse_init"


def marked_init(init: Stmt, is_first: Expr, never_empty: bool) -> Stmt:
    """An init in its place. ``is_first`` holds at the first step of the reduction."""
    return tirx.AttrStmt(nodes.integer(int(never_empty)), _INIT_KEY, is_first, init)


def _is_init(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == _INIT_KEY


def hoist_inits(body: Stmt) -> Stmt:
    while path := rewrite.path_to(body, _is_init):
        old, new = _hoist(path)
        body = rewrite.replace(body, old, new)
    return body


def _hoist(path: list[Stmt]) -> tuple[Stmt, Stmt]:
    """The statement to replace, and its replacement."""
    mark = path[-1]
    depths = [k for k, stmt in enumerate(path) if isinstance(stmt, tirx.For)]
    reducing = _reduction_depths(path, depths)
    zeros = {path[k].loop_var: path[k].min for k in reducing}
    if reducing:
        tops = [reducing[0]]
        # Blocks of a GPU cannot wait for one another, so the init needs a launch of its own.
        if any((nodes.thread_of(path[k]) or "").startswith("blockIdx") for k in reducing):
            tops.insert(0, depths[0])
        for top in tops:
            if (init := _lifted(path[top:], zeros, crosses_points=top < reducing[0])) is not None:
                rest = rewrite.replace(path[top], mark, nodes.nothing())
                return path[top], nodes.sequence([rewrite.renew(init), rest])
        extents = [path[k].extent for k in reducing if nodes.as_int(path[k].extent) is None]
        # A row may be empty, whatever the length of its axis.
        if rewrite.find(extents, (nodes.Load, nodes.Call)) or (
            extents and not nodes.as_int(mark.node)
        ):
            names = ", ".join(sorted(buffer.name for buffer in outputs_of(mark.body)))
            raise ScheduleError(
                f"the init of {names} cannot leave loop {path[reducing[0]].loop_var.name}, so an "
                "empty reduction would skip it. Keep spatial and reduction loops apart, and "
                "compute what the init reads outside the reduction"
            )
    return mark, nodes.guarded([mark.value], mark.body)


def _reduction_depths(path: list[Stmt], depths: list[int]) -> list[int]:
    """The loops that the first step depends on. A row whose length only scales it is not one."""
    is_first, found = path[-1].value, []
    for depth in reversed(depths):
        loop = path[depth]
        if rewrite.uses(is_first, [loop.loop_var]):
            found.append(depth)
            is_first = rewrite.substitute(is_first, {loop.loop_var: loop.min})
            is_first = rewrite.transform(is_first, tirx.Mul, _zero_if_a_factor_is)
    return found[::-1]


def _zero_if_a_factor_is(product: Expr) -> Expr:
    is_zero = any(nodes.as_int(prover.simplify(x)) == 0 for x in (product.a, product.b))
    return nodes.integer(0, nodes.dtype_of(product)) if is_zero else product


def _lifted(path: list[Stmt], zeros: dict[Var, Expr], crosses_points: bool) -> Stmt | None:
    """The init with the loops and guards of ``path`` that are not the reduction's."""
    mark = path[-1]
    is_first = prover.simplify(rewrite.substitute(mark.value, zeros))
    init, outputs = nodes.guarded([is_first], mark.body), outputs_of(mark.body)
    for stmt, child in zip(path[-2::-1], path[:0:-1], strict=True):
        if isinstance(stmt, tirx.For) and stmt.loop_var not in zeros:
            init = nodes.with_loop(stmt, body=init)
        elif isinstance(stmt, tirx.IfThenElse):
            tests = nodes.conjuncts(stmt.condition)
            tests = tests if child.same_as(stmt.then_case) else [tirx.Not(stmt.condition)]
            init = nodes.guarded([test for test in tests if not rewrite.uses(test, zeros)], init)
        elif isinstance(stmt, tirx.SeqStmt):
            allocs = [s for s in stmt.seq if isinstance(s, tirx.AllocBuffer)]
            own = [alloc for alloc in allocs if rewrite.uses(init, [alloc.buffer])]
            others = [s for s in stmt.seq if not s.same_as(child)]
            if any(not _is_scratch(alloc.buffer, init, others) for alloc in own):
                return None
            before = list(stmt.seq)[: [s.same_as(child) for s in stmt.seq].index(True)]
            if crosses_points and rewrite.uses(before, outputs):
                return None
            init = nodes.sequence([*own, init])
        elif not isinstance(stmt, tirx.For):
            return None
    inputs = rewrite.read_buffers(init) - rewrite.written_buffers(init)
    is_movable = not rewrite.uses(init, zeros) and not inputs & rewrite.written_buffers(path[0])
    return init if is_movable else None


def _is_scratch(buffer: Var, init: Stmt, others: list[Stmt]) -> bool:
    return buffer in rewrite.written_buffers(init) and not rewrite.uses(others, [buffer])
