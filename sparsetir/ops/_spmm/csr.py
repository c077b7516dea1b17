"""Schedules of SpMM over CSR: a tile of one row stays in registers while its entries go by."""

from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.ops._options import Options
from sparsetir.ops._recipes import has_block, read_in_vectors, vectorize_last
from sparsetir.ops._tiles import cpu_tile, gpu_lanes, prefetch_distance
from sparsetir.schedule import Schedule
from sparsetir.transform import lower_sparse_iter


def schedule(program: PrimFunc, feat: int, options: Options) -> PrimFunc:
    sch = Schedule(lower_sparse_iter(program))
    (_on_gpu if options.on_gpu else _on_cpu)(sch, feat, options)
    return sch.mod["main"]


def _on_cpu(sch: Schedule, feat: int, options: Options) -> None:
    (row,), (entry, feature) = sch.get_loops("spmm0"), sch.get_loops("spmm1")
    width = cpu_tile(feat, options)
    tile, vector = sch.split(feature, [None, width])
    sch.reorder(tile, entry, vector)
    sch.lift_loop(tile)
    _keep_in_registers(sch, tile, entry, vector)
    sch.prefetch(entry, "X", prefetch_distance(width, options))
    sch.parallel(row)


def _on_gpu(sch: Schedule, feat: int, options: Options) -> None:
    lanes = gpu_lanes(feat, options)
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
    if options.is_half:
        # Left to itself, nvcc unrolls this loop until the wider sums spill.
        sch.unroll(sch.split(entry, [None, 2])[1])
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
