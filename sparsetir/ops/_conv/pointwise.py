"""The schedule of the convolution with one tap."""

from tvm.tirx import PrimFunc

from sparsetir.ops._conv import program
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._recipes import lowered, vectorize_last
from sparsetir.ops._tiles import BLOCK_THREADS, WARP

_GPU_ROWS = 8


def scheduled(settings: Settings) -> PrimFunc:
    sch, on_gpu = lowered(program.pointwise(settings), {}), settings.options.on_gpu
    site, depth, channel = sch.get_loops("matmul0")
    if on_gpu:
        tile, warp, row = sch.split(site, [None, BLOCK_THREADS // WARP, _GPU_ROWS])
        strip, owner = sch.split(channel, [None, WARP])
        sch.reorder(tile, strip, warp, owner, depth, row)
    else:
        tile, row = sch.split(site, [None, settings.height])
        owner, lane = sch.split(channel, [None, min(settings.width, settings.c_out)])
        sch.reorder(tile, owner, depth, row, lane)
    sch.reverse_compute_at("finish0", owner, preserve_unit_loops=True)
    sch.unroll(row)
    sch.unroll(sch.get_loops("finish0")[-2])
    if on_gpu:
        axes = ("blockIdx.x", "blockIdx.y", "threadIdx.y", "threadIdx.x")
        for loop, axis in zip((tile, strip, warp, owner), axes, strict=True):
            sch.bind(loop, axis)
    else:
        sch.vectorize(lane)
        vectorize_last(sch, "finish0")
        sch.parallel(tile)
    return sch.mod["main"]
