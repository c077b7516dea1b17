"""Moves a kernel's shared buffers into dynamic shared memory when they pass the static limit."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt
from sparsetir.errors import ScheduleError

_MOST_STATIC_BYTES = 48 * 1024
# The most that any GPU allows. A build for a smaller one checks its own limit.
_MOST_BYTES = 227 * 1024
_ALIGNMENT = 64


def with_shared_memory(body: Stmt) -> Stmt:
    def is_shared(stmt: Stmt) -> bool:
        return isinstance(stmt, tirx.AllocBuffer) and nodes.scope_of(stmt.buffer) == "shared"

    offsets, total = {}, 0
    for alloc in rewrite.find_statements(body, is_shared):
        offsets[alloc.buffer] = total
        size = int(nodes.shape_of(alloc.buffer)[0]) * nodes.itemsize(nodes.dtype_of(alloc.buffer))
        total += -(-size // _ALIGNMENT) * _ALIGNMENT
    if total <= _MOST_STATIC_BYTES:
        return body
    if total > _MOST_BYTES:
        raise ScheduleError(
            f"{', '.join(buffer.name for buffer in offsets)} would take {total} bytes of shared "
            f"memory, but a block has at most {_MOST_BYTES}; compute them at an inner loop"
        )
    pool = nodes.new_buffer("shared_pool", [total], "uint8", "shared.dyn")
    moved = {
        b: nodes.new_buffer(b.name, nodes.shape_of(b), nodes.dtype_of(b), "shared.dyn")
        for b in offsets
    }
    declarations = [
        nodes.declaration(moved[buffer], tirx.address_of(nodes.load(pool, [offset])))
        for buffer, offset in offsets.items()
    ]
    body = rewrite.transform(
        body, tirx.AllocBuffer, lambda s: nodes.nothing() if is_shared(s) else s
    )
    return nodes.sequence([tirx.AllocBuffer(pool), *declarations, rewrite.substitute(body, moved)])
