"""Mends the reads and writes that TVM infers for a block."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Block


def without_own_buffers(block: Block) -> Block:
    """TVM lists the scalars that a block declares among its reads, and then rejects the block."""
    own = {*block.alloc_buffers, *(stmt.buffer for stmt in rewrite.find(block, tirx.AllocBuffer))}
    reads, writes = (
        [region for region in regions if not rewrite.uses(region, own)]
        for regions in (block.reads, block.writes)
    )
    is_sound = len(reads) + len(writes) == len(block.reads) + len(block.writes)
    return block if is_sound else nodes.with_block(block, reads=reads, writes=writes)
