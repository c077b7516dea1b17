"""From the edge softmax's settings to its scheduled function."""

from dataclasses import dataclass

from tvm.tirx import PrimFunc

from sparsetir.ops._options import Options
from sparsetir.ops._recipes import lowered
from sparsetir.ops._shared_tiles import over_lanes
from sparsetir.ops._softmax import program
from sparsetir.ops._tiles import BLOCK_THREADS, WARP


@dataclass(frozen=True)
class Settings:
    options: Options
    idtype: str

    def program(self) -> PrimFunc:
        return program.edge_softmax(self)


def scheduled(settings: Settings) -> PrimFunc:
    return _by_rows(settings.program(), settings, ("peak0", "total0", "share0"))


def scheduled_backward(settings: Settings) -> PrimFunc:
    return _by_rows(program.score_gradients(settings), settings, ("mean0", "slope0"))


def _by_rows(func: PrimFunc, settings: Settings, passes: tuple[str, ...]) -> PrimFunc:
    """On a GPU, a warp takes one row, and its lanes share the entries."""
    sch = lowered(func, {})
    row, _ = sch.get_loops("row0")
    if settings.options.on_gpu:
        block, warp = sch.split(row, [None, BLOCK_THREADS // WARP])
        sch.bind(block, "blockIdx.x")
        sch.bind(warp, "threadIdx.y")
        for name in passes:
            over_lanes(sch, sch.get_loops(name)[-1])
    else:
        sch.parallel(row)
    return sch.mod["main"]
