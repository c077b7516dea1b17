"""From attention's settings to its scheduled functions."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.ir import sparse_iterations
from sparsetir.ops._attention import backward_blocks, backward_entries, program
from sparsetir.ops._attention.cpu_blocks import blocks_on_cpu, tile_rows
from sparsetir.ops._attention.gpu_blocks import blocks_on_gpu
from sparsetir.ops._options import Options
from sparsetir.ops._recipes import lowered
from sparsetir.ops._shared_tiles import over_lanes
from sparsetir.ops._tiles import BLOCK_THREADS, WARP, WIDEST_LOAD_BYTES
from sparsetir.schedule import Schedule

_ALONG_CHANNELS = ("check0", "start0", "mean0", "score0", "slope0", "mix0", "finish0")


@dataclass(frozen=True)
class Settings:
    """A kernel that ``mends`` follows one in blocks, and redoes the tokens that are not finite."""

    heads: int
    kv_heads: int
    head_dim: int
    options: Options
    idtype: str
    in_blocks: bool
    mends: bool = False

    @property
    def on_tensor_cores(self) -> bool:
        return self.options.on_gpu and self.options.is_half

    @property
    def padded_dim(self) -> int:
        step = 32 if self.on_tensor_cores else 16 if self.options.on_gpu else tile_rows()
        return -(-self.head_dim // step) * step

    @property
    def parts(self) -> int:
        """How many warps share a block's softmax."""
        return BLOCK_THREADS // WARP if self.options.on_gpu else 1

    @property
    def operand(self) -> str:
        """The type of the tiles that are multiplied."""
        return self.options.dtype if self.on_tensor_cores else self.options.accumulator

    @property
    def scope(self) -> str:
        return "shared" if self.options.on_gpu else "local"

    @property
    def mixed_scope(self) -> str:
        """Tensor cores hand over their sums through shared memory."""
        return "shared" if self.on_tensor_cores else "local"

    @property
    def backward_fits(self) -> bool:
        """Whether shared memory holds the tiles of the keys' gradients, which take the most."""
        side, dim, pad = program.BLOCK, self.padded_dim, WIDEST_LOAD_BYTES
        if self.on_tensor_cores:
            pairs = 2 * side * (2 * dim + pad) + side * (6 * side + 4 * dim + 3 * pad)
        else:
            pairs = dim * (4 * side + pad) + side * (4 * dim + pad) + 8 * side * side
        return not self.options.on_gpu or 2 * pairs + 12 * side <= self.options.shared_bytes

    def owned(self, other: Any, token: Any) -> tuple[Any, Any]:
        """Orders a tile's subscripts. Vectors run along a band's tokens; tensor cores take rows."""
        return (token, other) if self.on_tensor_cores else (other, token)

    def of_query(self, query: Any, head: Any) -> tuple[Any, Any]:
        """Orders the subscripts of what the backward pass notes for each query."""
        return (head, query) if self.in_blocks or self.mends else (query, head)

    def program(self) -> PrimFunc:
        return (program.over_blocks if self.in_blocks else program.over_entries)(self)


def scheduled(settings: Settings) -> PrimFunc:
    return _scheduled(settings.program(), settings)


def scheduled_for_queries(settings: Settings) -> PrimFunc:
    programs = backward_blocks if settings.in_blocks else backward_entries
    return _scheduled(programs.query_gradients(settings), settings)


def scheduled_for_keys(settings: Settings) -> PrimFunc:
    programs = backward_blocks if settings.in_blocks else backward_entries
    return _scheduled(programs.key_gradients(settings), settings)


def _scheduled(func: PrimFunc, settings: Settings) -> PrimFunc:
    """The passes name their steps alike, so that one schedule serves all three."""
    sch, steps = lowered(func, {}), [f"{step.name}0" for step in sparse_iterations(func)]
    if settings.in_blocks:
        (blocks_on_gpu if settings.options.on_gpu else blocks_on_cpu)(sch, steps, settings)
    elif settings.options.on_gpu:
        _entries_on_gpu(sch, steps)
    else:
        sch.parallel(sch.fuse(*sch.get_loops("owner0")))
    return sch.mod["main"]


def _entries_on_gpu(sch: Schedule, steps: list[str]) -> None:
    """A warp takes one token and head, and its lanes share the channels."""
    block, warp = sch.split(sch.fuse(*sch.get_loops("owner0")), [None, BLOCK_THREADS // WARP])
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    for step in steps:
        if step in _ALONG_CHANNELS:
            sch.unroll(over_lanes(sch, sch.get_loops(step)[-1])[0])
