"""Gives the whole tiles of a split that does not divide a body without the split's guard."""

from tvm import tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.backend.loops.fusing import body_at
from sparsetir.backend.loops.tidy import tidy
from sparsetir.ir.ranges import Ranges


def peel(stmt: Stmt, ranges: Ranges) -> Stmt:
    if isinstance(stmt, tirx.For) and stmt.kind != nodes.VECTORIZED:
        stmt = _peeled(stmt, ranges)
    return rewrite.map_substatements(stmt, lambda child: peel(child, ranges))


def _peeled(loop: Stmt, ranges: Ranges) -> Stmt:
    for counted in rewrite.loops_in(loop):
        ranges.count_loop(counted)
    inner = {other.loop_var: other.extent for other in rewrite.loops_in(loop.body)}
    changed = rewrite.written_buffers(loop)
    branches = rewrite.find_statements(loop.body, lambda stmt: isinstance(stmt, tirx.IfThenElse))
    guards: list[Expr] = []
    worst: list[Expr] = []
    for test in (test for branch in branches for test in nodes.conjuncts(branch.condition)):
        last = None if rewrite.uses(test, changed) else _at_last_step(test, loop, inner)
        if last is not None and ranges.is_exact(test.a):
            guards.append(test)
            worst += [] if any(nodes.same(last, known) for known in worst) else [last]
    if not guards:
        return loop

    def unguarded(branch: Stmt) -> Stmt:
        tests = [t for t in nodes.conjuncts(branch.condition) if not any(map(t.same_as, guards))]
        return nodes.guarded(tests, branch.then_case, branch.else_case)

    whole = rewrite.transform(loop.body, tirx.IfThenElse, unguarded)
    # Where only the last step is cut short, its guards become constants.
    is_last_alone = nodes.as_int(loop.extent) is not None and all(
        prover.Facts().within(loop.loop_var, loop.extent - 1).proves(test) for test in worst
    )
    cut = (
        tidy(body_at(loop, loop.extent - 1), ranges) if is_last_alone else rewrite.renew(loop.body)
    )
    return nodes.with_loop(loop, body=nodes.guarded(worst, whole, cut))


def _at_last_step(test: Expr, loop: Stmt, inner: dict[Var, Expr]) -> Expr | None:
    """``tile * 8 + 7 < n`` for ``tile * 8 + k < n``, if short inner loops alone vary in it."""
    if not isinstance(test, tirx.LT) or not nodes.is_integer(test.a):
        return None
    if not rewrite.uses(test.a, [loop.loop_var]) or rewrite.uses(test.b, {loop.loop_var, *inner}):
        return None
    # A load may be valid only under the guards between here and the test.
    known = rewrite.find(loop.extent, nodes.Load)
    if not all(any(nodes.same(x, k) for k in known) for x in rewrite.find(test, nodes.Load)):
        return None
    lasts = {}
    for scale, factors in prover.terms(test.a):
        if rewrite.uses(factors, inner):
            count = nodes.as_int(inner.get(factors[0])) if len(factors) == 1 else None
            if count is None or scale < 0:
                return None
            lasts[factors[0]] = nodes.integer(count - 1, nodes.dtype_of(factors[0]))
    return prover.simplify(rewrite.substitute(test, lasts)) if lasts else None
