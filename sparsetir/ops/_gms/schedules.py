"""Schedules of the gather-matmul-scatter."""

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


def gather_on_cpu(sch: Schedule, name: str, settings: Settings) -> int:
    """The iteration ``name`` sums rows of ``X`` in vectors. Gives the distance of its prefetch."""
    block = f"{name}1" if settings.is_ragged else f"{name}0"
    *_, source, channel = sch.get_loops(block)
    row, count = sch.get_loops(f"{name}0")[0], int(sch.get(channel).extent)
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
    return distance


def _on_cpu(sch: Schedule, settings: Settings) -> None:
    """A thread owns a part, and a tile of products stays in its registers."""
    gather_on_cpu(sch, "gather", settings)
    depth, row, lane = sch.get_loops("matmul0")
    sch.unroll(row)
    sch.vectorize(lane)
    sch.decompose_reduction("matmul0", depth)
    sch.unroll(sch.get_loops("scatter0")[0])
    vectorize_last(sch, "scatter0")
    sch.parallel(sch.get_loops("part0")[0])


def _on_gpu(sch: Schedule, settings: Settings) -> None:
    """A warp takes a tile, or a whole part where there are to be no atomics."""
    *_, source, channel = sch.get_loops("gather1" if settings.is_ragged else "gather0")
    sch.reorder(*over_lanes(sch, channel), source)
    if settings.on_tensor_cores:
        over_lanes(sch, sch.get_loops("round0")[-1])
        dtype = settings.options.dtype
        loops = sch.get_loops("matmul0")
        operands = (("Left", wmma(dtype=dtype)), ("Packed", wmma(dtype=dtype, scope="global")))
        multiply_on_tensor_cores(sch, "matmul0", (loops[1], loops[2], loops[0]), operands)
        over_lanes(sch, sch.get_loops("scatter0")[-1])
        if settings.terms > 1:
            over_lanes(sch, sch.get_loops("mend0")[-1])
            sch.annotate("mend0", "atomic", True)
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
    for block in ["start0", "finish0"][: 1 + settings.finishes]:
        over_lanes(sch, sch.get_loops(block)[-1])
    sch.bind(sch.get_loops("part0")[0], "blockIdx.x")
