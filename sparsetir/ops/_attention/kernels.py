"""From attention's settings to its scheduled function."""

from dataclasses import dataclass

from tvm.tirx import PrimFunc

from sparsetir._tvm.codegen import vector_registers
from sparsetir.ops._attention import program
from sparsetir.ops._options import Options
from sparsetir.ops._recipes import lowered, vectorize_last
from sparsetir.ops._shared_tiles import multiply_on_tensor_cores, over_lanes
from sparsetir.ops._tiles import BLOCK_THREADS, WARP, cpu_lanes
from sparsetir.schedule import Schedule, wmma

_ALONG_QUERIES = (
    "start0",
    "start_softmax0",
    "remember0",
    "peak0",
    "rescale0",
    "share0",
    "normalise0",
)
_VECTORS = 2


@dataclass(frozen=True)
class Settings:
    heads: int
    kv_heads: int
    head_dim: int
    options: Options
    idtype: str
    in_blocks: bool

    @property
    def padded_dim(self) -> int:
        step = 16 if self.options.on_gpu else _tile_rows()
        return -(-self.head_dim // step) * step

    def program(self) -> PrimFunc:
        return (program.over_blocks if self.in_blocks else program.over_entries)(self)


def _tile_rows() -> int:
    """Half of the registers hold a tile's sums."""
    return vector_registers()[0] // 2 // _VECTORS


def scheduled(settings: Settings) -> PrimFunc:
    sch = lowered(settings.program(), {})
    if settings.in_blocks:
        (_blocks_on_gpu if settings.options.on_gpu else _blocks_on_cpu)(sch, settings)
    elif settings.options.on_gpu:
        _entries_on_gpu(sch)
    else:
        sch.parallel(sch.fuse(*sch.get_loops("query0")))
    return sch.mod["main"]


def _entries_on_gpu(sch: Schedule) -> None:
    """A warp takes one query and head, and its lanes share the channels."""
    block, warp = sch.split(sch.fuse(*sch.get_loops("query0")), [None, BLOCK_THREADS // WARP])
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    for name in ("start0", "score0", "mix0", "finish0"):
        sch.unroll(over_lanes(sch, sch.get_loops(name)[-1])[0])


def _blocks_on_cpu(sch: Schedule, settings: Settings) -> None:
    width = min(_VECTORS * cpu_lanes(settings.options), program.BLOCK)
    for block in ("score0", "mix0"):
        row, query, depth = sch.get_loops(block)
        band, row = sch.split(row, [None, _tile_rows()])
        strip, lane = sch.split(query, [None, width])
        sch.reorder(band, strip, depth, row, lane)
        output = "add0" if block == "mix0" else sch.cache_write(block, 0, "local")
        sch.reverse_compute_at(output, strip, preserve_unit_loops=True)
        sch.unroll(row)
        sch.vectorize(lane)
        sch.decompose_reduction(block, depth)
        sch.unroll(sch.get_loops(output)[-2])
        vectorize_last(sch, output)
    for block in (*_ALONG_QUERIES, "load_keys0"):
        vectorize_last(sch, block)
    sch.parallel(sch.fuse(*sch.get_loops("band0")))


def _blocks_on_gpu(sch: Schedule, settings: Settings) -> None:
    """A warp takes one band and head. Between the two products, each lane has one query."""
    cores = wmma(dtype=settings.options.dtype)
    for block, left, right in (("score0", "Keys", "Queries"), ("mix0", "Values", "Shares")):
        multiply_on_tensor_cores(sch, block, sch.get_loops(block), ((left, cores), (right, cores)))
    for block in (*_ALONG_QUERIES, "add0"):
        sch.bind(sch.get_loops(block)[-1], "threadIdx.x")
    for block in ("load_queries0", "load_keys0", "finish0"):
        over_lanes(sch, sch.get_loops(block)[-1])
    sch.bind(sch.fuse(*sch.get_loops("band0")), "blockIdx.x")
