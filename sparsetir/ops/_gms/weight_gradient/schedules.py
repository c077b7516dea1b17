"""Schedules of the weight gradient: a stage's rows are gathered once, for all register tiles."""

from tvm.tirx import PrimFunc

from sparsetir.ops._gms.schedules import gather_on_cpu
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.weight_gradient.patches import sides_of
from sparsetir.ops._gms.weight_gradient.program import weight_gradient
from sparsetir.ops._recipes import lowered, vectorize_last
from sparsetir.ops._tiles import BLOCK_THREADS, widest_vector
from sparsetir.schedule import Schedule

_UNROLLED_ROWS, _UNROLLED_CHUNKS = 8, 16


def scheduled(settings: Settings) -> PrimFunc:
    sch = lowered(weight_gradient(settings), {})
    (_on_gpu if settings.options.on_gpu else _on_cpu)(sch, settings)
    return sch.mod["main"]


def _on_cpu(sch: Schedule, settings: Settings) -> None:
    distance = gather_on_cpu(sch, "left", settings)
    sch.prefetch(sch.get_loops("right0")[0], "DY", distance)
    for name in ("start0", "right0", "store0"):
        vectorize_last(sch, name)
    row = sch.get_loops("matmul0")[0]
    for name in ("matmul0", "add0"):
        sch.unroll(sch.get_loops(name)[-2])
        vectorize_last(sch, name)
    sch.decompose_reduction("matmul0", row)
    sch.parallel(sch.fuse(*sch.get_loops("chunk0")))


def _on_gpu(sch: Schedule, settings: Settings) -> None:
    """A block of threads takes a patch of a chunk."""
    down, across = sides_of(settings)
    for name, side in (("left", across if settings.is_depthwise else down), ("right", across)):
        block = "left1" if name == "left" and settings.is_ragged else f"{name}0"
        *outer, channel = sch.get_loops(block)
        vector = min(widest_vector(side.channels, settings.options.accumulator), side.size)
        run, thread, lane = sch.split(channel, [None, across.tiles, vector])
        if name == "left":
            sch.reorder(run, thread, outer[-1], lane)
            total = sch.cache_write(block, 0, "local")
            sch.reverse_compute_at(total, thread, preserve_unit_loops=True)
            vectorize_last(sch, total)
        step, row = sch.split(sch.get_loops(f"{name}0")[0], [None, down.tiles])
        sch.bind(row, "threadIdx.y")
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lane)
        if block != "left1":
            sch.unroll(step)
    step, row = sch.split(sch.get_loops("matmul0")[0], [None, _UNROLLED_ROWS])
    for name in ("start0", "matmul0", "add0", "store0"):
        height, lane = sch.get_loops(name)[-2:]
        sch.unroll(height)
        if name == "store0" and settings.options.accumulator == "float32":
            sch.vectorize(lane)
        else:
            sch.unroll(lane)
    sch.unroll(row)
    sch.decompose_reduction("matmul0", step)
    for name in ("start0", "tile0", "store0"):
        rows, columns = sch.get_loops(name)[:2]
        sch.bind(rows, "threadIdx.y")
        sch.bind(columns, "threadIdx.x")
    sch.bind(sch.fuse(*sch.get_loops("chunk0")), "blockIdx.x")
    _join_on_gpu(sch)


def _join_on_gpu(sch: Schedule) -> None:
    """A thread to each weight. It has many loads in flight, as a relation may have all chunks."""
    member, column = sch.get_loops("join1")
    sch.reorder(column, member)
    sch.lift_loop(column)
    total = sch.cache_write("join0", 0, "local")
    sch.reverse_compute_at(total, column, preserve_unit_loops=True)
    sch.unroll(sch.split(member, [None, _UNROLLED_CHUNKS])[1])
    relation, patch, row, column = sch.get_loops("join0")
    height, width = (int(sch.get(loop).extent) for loop in (row, column))
    band, row = sch.split(row, [None, min(BLOCK_THREADS // width, height)])
    sch.bind(sch.fuse(relation, patch), "blockIdx.x")
    sch.bind(band, "blockIdx.y")
    sch.bind(row, "threadIdx.y")
    sch.bind(column, "threadIdx.x")
