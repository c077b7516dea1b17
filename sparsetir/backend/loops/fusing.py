"""Joins and splits plain loops."""

from collections.abc import Callable, Sequence

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var


def fuse_loops(loops: Sequence[Stmt], body: Stmt) -> Stmt:
    """One loop over the points of rectangular ``loops``, around ``body``."""
    if len(loops) == 1:
        return nodes.with_loop(loops[0], body=body)
    # Two negative extents must not make a positive one.
    extents = [nodes.in_int64(nodes.at_least_zero(loop.extent)) for loop in loops]
    point = Var("_".join(loop.loop_var.name for loop in loops), "int64")
    values, rest = {}, point
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        digit = rest if loop.same_as(loops[0]) else rest % extent
        values[loop.loop_var] = nodes.cast(digit, nodes.dtype_of(loop.loop_var))
        rest = rest // extent
    return nodes.loop(point, nodes.product(extents), rewrite.substitute(body, values))


def body_at(loop: Stmt, value: Expr) -> Stmt:
    """A copy of the loop's body for one value of its variable."""
    value = nodes.cast(value, nodes.dtype_of(loop.loop_var))
    return rewrite.renew(rewrite.substitute(loop.body, {loop.loop_var: value}))


def in_chunks(loop: Stmt, width: int, chunk: Callable[[Expr], Stmt]) -> Stmt:
    """A loop over chunks that cover ``loop``. ``chunk`` is given the first index of each."""
    count = (loop.extent - 1) // width + 1
    return nodes.new_loop(f"{loop.loop_var.name}_chunk", count, lambda k: chunk(k * width))


def cascade(
    extent: Expr, widths: Sequence[int], run: Callable[[Expr, int], Stmt]
) -> tuple[Stmt, Expr]:
    """Covers ``0..extent`` by runs of falling widths. Also gives where the last run ends."""
    extent = nodes.at_least_zero(extent)
    parts, done = [], nodes.integer(0, nodes.dtype_of(extent))
    for width in widths:
        count = (extent - done) // width
        if nodes.as_int(count) == 1:
            parts.append(run(done, width))
        elif nodes.as_int(count) != 0:
            var = Var("run", nodes.dtype_of(extent))
            parts.append(nodes.loop(var, count, run(done + var * width, width)))
        done = extent // width * width
    return nodes.sequence(parts), done
