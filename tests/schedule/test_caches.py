"""Caches, and where they are filled and emptied."""

import pytest

from tests.schedule.subjects import (
    CHAIN,
    IN_PLACE,
    MATMUL,
    SPMM,
    SPMM_RELU,
    STENCIL,
    TRANSPOSED,
    check,
    extents,
    lowered,
    names,
    refuse,
)


def shape(regions):
    return [str(size) for size in regions[0].source.shape]


@pytest.mark.parametrize("buffer", ["W", "X", "Nbr_indices"])
def test_cache_read_in_a_row(buffer):
    sch = lowered(SPMM)
    chunk, _ = sch.split(sch.get_loops("spmm1")[0], [None, 3])
    copy = sch.read_at(chunk, "spmm1", buffer, "local")
    assert names(sch, sch.get_child_blocks(chunk)) == [f"{buffer}_local", "spmm1"]
    assert extents(sch, copy)[1] == "3"
    check(sch, SPMM)


@pytest.mark.parametrize(("case", "block"), [(SPMM, "spmm1"), (TRANSPOSED, "transposed1")])
def test_cache_write(case, block):
    sch = lowered(case)
    j, f = sch.get_loops(block)
    tile, lane = sch.split(f, [None, 4])
    sch.reorder(tile, j, lane)
    sch.write_at(tile, block, "Y", "local")
    assert names(sch, sch.get_child_blocks(tile)) == [block, "Y_local"]
    check(sch, case)


def test_dim_order_lays_out_a_cache():
    sch = lowered(MATMUL)
    read = sch.reverse_cache_read("product", "A", "local", [2, 0])
    write = sch.reverse_cache_write("product", "C", "local", [1, 0])
    mapped = sch.reindex_cache_read("product", "B", "local", lambda i, j, k: (j, k))
    back = sch.reindex_cache_write("bias", "D", "local", lambda i, j: (j, i))
    plain = sch.reindex("bias", ("read", 1))
    assert shape(sch.get(read).writes) == ["6", "8"]
    assert shape(sch.get(mapped).writes) == ["4", "6"]
    assert shape(sch.get(write).reads) == shape(sch.get(back).reads) == ["4", "8"]
    assert shape(sch.get(plain).writes) == ["8", "4"]
    check(sch, MATMUL)


def test_refusals():
    sch = lowered(MATMUL)
    refuse(sch, "dim_order", "reverse_cache_read", "product", "A", "local", [0, 0])
    refuse(sch, "only choose", "reindex_cache_read", "bias", 0, "local", lambda i, j: (i + j,))
    refuse(sch, "is a parameter", "set_scope", "bias", "D", "local")
    refuse(sch, "is a parameter", "storage_align", "bias", "D", 0, 4, 1)
    copy = sch.cache_read("product", "A", "local")
    refuse(sch, "not under loop", "compute_at", copy, sch.get_loops("bias")[0])
    refuse(lowered(IN_PLACE), "also writes A", "cache_read", "scale", "A", "local")


def test_a_cache_of_several_subscripts():
    sch = lowered(STENCIL)
    tile, _ = sch.split(sch.get_loops("window")[0], [None, 4])
    copy = sch.read_at(tile, "window", "B", "local")
    assert extents(sch, copy) == ["3", "6"]
    check(sch, STENCIL)


def test_set_scope_and_storage_align():
    sch = lowered(CHAIN)
    sch.compute_at("double", sch.split(sch.get_loops("add")[0], [None, 4])[0])
    sch.set_scope("double", "B", "shared")
    sch.storage_align("double", "B", 0, 8, 1)
    sch.bind(sch.get_loops("add")[0], "blockIdx.x")
    assert "B_ptr[36]" in check(sch, CHAIN, "cuda-sim").source


@pytest.mark.parametrize("depth", [0, 1])
def test_an_epilogue_joins_its_producer(depth):
    sch = lowered(SPMM_RELU)
    loop = sch.get_loops("spmm0")[depth]
    sch.reverse_compute_at("relu0", loop)
    assert names(sch, sch.get_child_blocks(loop)) == ["spmm0", "relu0"]
    check(sch, SPMM_RELU)


def test_an_epilogue_waits_for_the_whole_sum():
    sch = lowered(SPMM_RELU)
    refuse(sch, "reduction", "reverse_compute_at", "relu0", sch.get_loops("spmm1")[0])
