"""Schedules of the gather-matmul-scatter."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._recipes import lowered, vectorize_last
from sparsetir.ops._shared_tiles import multiply_on_tensor_cores, over_lanes
from sparsetir.ops._tiles import cpu_tile, prefetch_distance
from sparsetir.schedule import Schedule, wmma


def scheduled(settings: Settings) -> PrimFunc:
    sch = lowered(settings.program(), {})
    (_on_gpu if settings.options.on_gpu else _on_cpu)(sch, settings)
    return sch.mod["main"]


def _gather_loops(sch: Schedule, settings: Settings) -> tuple[str, Any, Any, Any]:
    block = "gather1" if settings.is_ragged else "gather0"
    *_, source, channel = sch.get_loops(block)
    return block, sch.get_loops("gather0")[0], source, channel


def _on_cpu(sch: Schedule, settings: Settings) -> None:
    """A thread owns a part, and a tile of products stays in its registers."""
    block, row, source, channel = _gather_loops(sch, settings)
    count = int(sch.get(channel).extent)
    run, vector = sch.split(channel, [None, cpu_tile(count, settings.options)])
    sch.reorder(run, source, vector)
    if settings.is_ragged:
        total = sch.cache_write(block, 0, "local")
        sch.reverse_compute_at(total, run, preserve_unit_loops=True)
        vectorize_last(sch, total)
    sch.vectorize(vector)
    sch.decompose_reduction(block, source)
    distance = prefetch_distance(count, settings.options)
    sch.prefetch(source if settings.is_ragged else row, "X", distance)

    depth, row, lane = sch.get_loops("matmul0")
    sch.unroll(row)
    sch.vectorize(lane)
    sch.decompose_reduction("matmul0", depth)
    sch.unroll(sch.get_loops("scatter0")[0])
    vectorize_last(sch, "scatter0")
    sch.parallel(sch.get_loops("part0")[0])


def _on_gpu(sch: Schedule, settings: Settings) -> None:
    """A warp takes a tile, or a whole part where there are to be no atomics."""
    block, _, source, channel = _gather_loops(sch, settings)
    sch.reorder(*over_lanes(sch, channel), source)
    if settings.on_tensor_cores:
        over_lanes(sch, sch.get_loops("round0")[-1])
        dtype = settings.options.dtype
        loops = sch.get_loops("matmul0")
        operands = (("Left", wmma(dtype=dtype)), ("Packed", wmma(dtype=dtype, scope="global")))
        multiply_on_tensor_cores(sch, "matmul0", (loops[1], loops[2], loops[0]), operands)
        over_lanes(sch, sch.get_loops("scatter0")[-1])
    else:
        depth, row, lane = sch.get_loops("matmul0")
        sch.reorder(lane, depth, row)
        sch.bind(lane, "threadIdx.x")
        sch.unroll(row)
        row, lane = sch.get_loops("scatter0")
        sch.reorder(lane, row)
        sch.bind(lane, "threadIdx.x")
        sch.unroll(row)
    if settings.is_atomic:
        sch.annotate("scatter0", "atomic", True)
        sch.bind(sch.get_loops("tile0")[0], "blockIdx.x")
        return
    finishes = settings.options.is_half or settings.activation is not None
    for block in ["start0", "finish0"][: 1 + finishes]:
        over_lanes(sch, sch.get_loops(block)[-1])
    sch.bind(sch.get_loops("part0")[0], "blockIdx.x")
