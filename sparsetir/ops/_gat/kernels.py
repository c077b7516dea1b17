"""From graph attention's settings to its scheduled functions."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.ops._gat import program
from sparsetir.ops._options import Options
from sparsetir.ops._recipes import divisor, lowered, read_in_vectors
from sparsetir.ops._tiles import Lanes, cpu_lanes, gpu_lanes, prefetch_distance
from sparsetir.schedule import Schedule

# The vector registers that the sums of one task may fill.
_TILE_VECTORS = 16
_FACTS_AHEAD = 12


@dataclass(frozen=True)
class Settings:
    heads: int
    channels: int
    options: Options
    idtype: str
    has_bias: bool = False
    has_dropout: bool = False
    shows_weights: bool = False

    @property
    def plain(self) -> "Settings":
        """For the kernels that no per-edge array reaches."""
        return Settings(self.heads, self.channels, self.options, self.idtype)

    @property
    def group(self) -> int:
        """The heads of one task. On the CPU, their scores are one vector."""
        if self.options.on_gpu:
            return 1
        vectors = -(-self.channels // cpu_lanes(self.options))
        return divisor(self.heads, max(_TILE_VECTORS // vectors, 1))

    @property
    def constants(self) -> tuple[int, int, int, str, str, str]:
        types = self.idtype, self.options.dtype, self.options.accumulator
        return self.heads, self.channels, self.group, *types


def forward(settings: Settings) -> PrimFunc:
    sch = lowered(program.forward(settings), {})
    if settings.options.on_gpu:
        lanes = _tasks_on_gpu(sch, settings)
        for block in ("clear0", "mix0", "finish0"):
            lane, vector = _channels_on_gpu(sch, block, lanes)
            if block == "mix0":
                read_in_vectors(sch, block, "X", lane)
            sch.vectorize(vector)
    else:
        _on_cpu(sch, settings, ("start0", "peak0", "share0"), ("clear0", "mix0", "finish0"), "X")
    return sch.mod["main"]


def backward(settings: Settings) -> PrimFunc:
    sch = lowered(program.backward(settings), {})
    tiles = ("clear0", "load0", "mix0", "finish0")
    if settings.options.on_gpu:
        lanes = _tasks_on_gpu(sch, settings)
        for block in tiles:
            sch.vectorize(_channels_on_gpu(sch, block, lanes)[1])
        sch.unroll(_channels_on_gpu(sch, "dot0", lanes)[1])
    else:
        _on_cpu(sch, settings, ("start0", "share0", "score0"), tiles, "Grad")
        sch.unroll(sch.get_loops("dot0")[0])
        sch.prefetch(sch.get_loops("edge0")[0], "Facts", _FACTS_AHEAD)
    return sch.mod["main"]


def facts(settings: Settings) -> PrimFunc:
    sch = lowered(program.facts(settings), {})
    if settings.options.on_gpu:
        lane, vector = _channels_on_gpu(sch, "dot0", _tasks_on_gpu(sch, settings))
        for buffer in ("Grad", "Y"):
            read_in_vectors(sch, "dot0", buffer, lane)
        sch.unroll(vector)
    else:
        sch.parallel(sch.get_loops("task0")[0])
    return sch.mod["main"]


def _on_cpu(
    sch: Schedule, settings: Settings, scores: tuple[str, ...], tiles: tuple[str, ...], rows: str
) -> None:
    """The blocks ``scores`` run along heads, and ``tiles`` along channels. ``rows`` is gathered."""
    for block in (*scores, "record0", *tiles):
        *outer, last = sch.get_loops(block)
        sch.vectorize(last)
        if block in tiles:
            sch.unroll(outer[-1])
    distance = prefetch_distance(settings.group * settings.channels, settings.options)
    sch.prefetch(sch.get_loops("edge0")[0], rows, distance)
    sch.parallel(sch.get_loops("task0")[0])


def _tasks_on_gpu(sch: Schedule, settings: Settings) -> Lanes:
    """A few lanes share a head's channels, and each works out the head's scores for itself."""
    lanes = gpu_lanes(settings.channels, settings.options)
    block, task = sch.split(sch.fuse(*sch.get_loops("task0")), [None, lanes.per_block])
    sch.bind(block, "blockIdx.x")
    sch.bind(task, "threadIdx.y")
    return lanes


def _channels_on_gpu(sch: Schedule, block: str, lanes: Lanes) -> tuple[Any, Any]:
    step, lane, vector = sch.split(sch.get_loops(block)[-1], [None, lanes.count, lanes.vector])
    sch.reorder(lane, step)
    sch.unroll(step)
    sch.bind(lane, "threadIdx.x")
    return step, vector
