"""Lets an iteration use the variable of a loop around it.

TVM shows a block only those loop variables that some block binds, and an iteration is a block
whose own variables are taken. So such a loop's body is put in a block that binds the variable.
"""

from collections.abc import Iterable
from typing import Any

from tvm import ir, tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Block, Realize, Stmt, Var
from sparsetir.ir.iteration import is_iteration


def bind_loop_variables(body: Stmt) -> Stmt:
    return rewrite.transform(body, tirx.For, _bind)


def _bind(loop: Stmt) -> Stmt:
    iterations = list(filter(is_iteration, rewrite.find(loop.body, Realize)))
    if not rewrite.uses(iterations, [loop.loop_var]):
        return loop
    var = Var(f"v{loop.loop_var.name}", loop.loop_var.ty)
    body = rewrite.substitute(loop.body, {loop.loop_var: var})
    # Opaque, since one step may depend on the step before it.
    step = tirx.IterVar(ir.Range.from_min_extent(loop.min, loop.extent), var, tirx.IterVar.Opaque)
    reads = _whole(rewrite.read_buffers(body), body)
    writes = _whole(rewrite.written_buffers(body), body)
    block = Block([step], reads, writes, f"{loop.loop_var.name}_step", body)
    return nodes.with_loop(loop, body=Realize([loop.loop_var], True, block))


def _whole(buffers: Iterable[Var], body: Stmt) -> list[Any]:
    """The regions of those ``buffers`` that are declared outside ``body``."""
    outer = set(buffers) - {stmt.buffer for stmt in rewrite.find(body, tirx.AllocBuffer)}
    for block in rewrite.find(body, Block):
        outer -= {*block.alloc_buffers, *(match.buffer for match in block.match_buffers)}
    return [
        nodes.region(buffer, [(nodes.integer(0, nodes.dtype_of(n)), n) for n in buffer.ty.shape])
        for buffer in dict.fromkeys(rewrite.find(body, Var))
        if buffer in outer
    ]
