"""Schedules of SpMM over CSR: a tile of one row stays in registers while its entries go by."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.ops._options import Options
from sparsetir.ops._recipes import has_block, read_in_vectors, vectorize_last
from sparsetir.ops._tiles import cpu_lanes, cpu_tile, gpu_lanes, prefetch_distance
from sparsetir.runtime.hardware import last_cache_bytes
from sparsetir.schedule import Schedule
from sparsetir.transform import lower_sparse_iter

_PANEL_VECTORS = 8
# Panels pay where X overflows the cache, a panel fits, and each row is read this many times.
_LEAST_REUSE = 32
# Up to this size X stays near the cores, where prefetching costs more than it saves.
_NEAR_BYTES = 4 * 2**20


def panel_for(cols: int, nnz: int, feat: int, options: Options) -> int:
    """The features in a panel, if all rows are to read one panel of ``X`` before the next."""
    width, cache = _PANEL_VECTORS * cpu_lanes(options), last_cache_bytes() // options.itemsize
    pays = feat > 2 * width and cols * feat > 2 * cache >= 2 * cols * width
    return width if pays and nnz >= _LEAST_REUSE * cols and not options.on_gpu else 0


def stays_near(cols: int, feat: int, options: Options) -> bool:
    return not options.on_gpu and cols * feat * options.itemsize <= _NEAR_BYTES


@dataclass(frozen=True)
class Tiling:
    """``tile`` features are summed at once, ``ahead`` entries are loaded early. 0 means usual."""

    panel: int = 0
    tile: int = 0
    ahead: int = 0
    is_near: bool = False

    def prefetch_distance(self, width: int, options: Options) -> int:
        """0 means that nothing is prefetched."""
        return self.ahead or (0 if self.is_near else prefetch_distance(width, options))


def schedule(program: PrimFunc, feat: int, tiling: Tiling, options: Options) -> PrimFunc:
    sch = Schedule(lower_sparse_iter(program))
    (_on_gpu if options.on_gpu else _on_cpu)(sch, feat, tiling, options)
    return sch.mod["main"]


def _on_cpu(sch: Schedule, feat: int, tiling: Tiling, options: Options) -> None:
    has_panels = tiling.panel > 0
    width = tiling.panel or min(tiling.tile, feat) or cpu_tile(feat, options)
    (row,), (entry, feature) = sch.get_loops("spmm0"), sch.get_loops("spmm1")
    tile, vector = sch.split(feature, [None, width])
    sch.reorder(tile, entry, vector)
    sch.lift_loop(tile)
    if has_panels:
        sch.reorder(tile, row)
    _keep_in_registers(sch, row if has_panels else tile, entry, vector)
    if distance := tiling.prefetch_distance(width, options):
        sch.prefetch(entry, "Panels" if has_panels else "X", distance)
    sch.parallel(row)


def _on_gpu(sch: Schedule, feat: int, tiling: Tiling, options: Options) -> None:
    lanes = gpu_lanes(feat, options, tiling.tile)
    (row,), (entry, feature) = sch.get_loops("spmm0"), sch.get_loops("spmm1")
    block, group = sch.split(row, [None, lanes.per_block])
    tile, lane, vector = sch.split(feature, [None, lanes.count, lanes.vector])
    sch.reorder(tile, lane, entry, vector)
    sch.lift_loop(tile)
    sch.lift_loop(lane)
    if lanes.vector > 1:
        # The arithmetic may be narrower than a load: in float32 for halves, or scalar for a max.
        read_in_vectors(sch, "spmm1", "X", entry)
    _keep_in_registers(sch, lane, entry, vector)
    # Left to itself, nvcc unrolls the loop until the wider sums of halves spill.
    if ahead := tiling.ahead or 2 * options.is_half:
        sch.unroll(sch.split(entry, [None, ahead])[1])
    sch.bind(block, "blockIdx.x")
    sch.bind(group, "threadIdx.y")
    sch.bind(tile, "blockIdx.y")
    sch.bind(lane, "threadIdx.x")


def _keep_in_registers(sch: Schedule, owner: Any, entry: Any, vector: Any) -> None:
    """Each step of the loop ``owner`` sums one vector, and then writes it out."""
    output = "finish0" if has_block(sch, "finish0") else sch.cache_write("spmm0", "Y", "local")
    sch.reverse_compute_at(output, owner, preserve_unit_loops=True)
    if output == "finish0":
        sch.set_scope("spmm1", "Sums", "local")
    sch.vectorize(vector)
    sch.decompose_reduction("spmm1", entry)
    vectorize_last(sch, output)
