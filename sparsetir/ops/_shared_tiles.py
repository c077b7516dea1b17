"""Steps for a warp that works on tiles in shared memory."""

from collections.abc import Sequence
from typing import Any

from sparsetir.ops._tiles import WARP
from sparsetir.schedule import WMMA, Schedule


def over_lanes(sch: Schedule, loop: Any) -> list[Any]:
    """Deals a loop's steps out to the lanes. Gives the loop over rounds, and that over lanes."""
    rounds, lane = sch.split(loop, [None, WARP])
    sch.bind(lane, "threadIdx.x")
    return [rounds, lane]


def multiply_on_tensor_cores(
    sch: Schedule,
    block: str,
    loops: Sequence[Any],
    operands: tuple[tuple[str, WMMA], tuple[str, WMMA]],
) -> None:
    """``loops`` run over rows, columns and depth. Each operand comes with its own intrinsics.

    The result is in shared memory, like the left operand.
    """
    (left, cores), (right, right_cores) = operands
    down, row = sch.split(loops[0], [None, cores.m])
    across, column = sch.split(loops[1], [None, cores.n])
    step, depth = sch.split(loops[2], [None, cores.k])
    sch.reorder(down, across, step, row, column, depth)
    loads = [
        (sch.cache_read(block, left, "wmma.matrix_a"), cores.load_a),
        (sch.cache_read(block, right, "wmma.matrix_b"), right_cores.load_b),
    ]
    store = sch.write_at(across, block, 0, "wmma.accumulator")
    for copy, _ in loads:
        sch.compute_at(copy, step)
    fill = sch.decompose_reduction(block, step)
    for copy, intrinsic in [*loads, (store, cores.store), (fill, cores.fill)]:
        sch.tensorize(sch.get_loops(copy)[-2], intrinsic)
    sch.tensorize(row, cores.mma)
