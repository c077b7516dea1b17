"""Reductions, and what a block declares."""

import numpy as np
import pytest

import sparsetir as st
from tests.kernels.structures import values
from tests.schedule.subjects import (
    CHAIN,
    IN_PLACE,
    MATMUL,
    SPMM,
    TWINS,
    check,
    dense,
    lowered,
    names,
    nest,
    refuse,
)


def test_decompose_reduction():
    sch = lowered(SPMM)
    block, (j, f) = sch.get_block("spmm1"), sch.get_loops("spmm1")
    refuse(sch, "must come before", "decompose_reduction", block, f)
    init = sch.decompose_reduction(block, j)
    assert names(sch, [init, block]) == ["spmm1_init", "spmm1_update"]
    refuse(sch, "no init", "decompose_reduction", block, j)
    check(sch, SPMM)


def test_a_handle_outlives_two_decompositions():
    sch = lowered(MATMUL)
    block, (i, _, k) = sch.get_block("product"), sch.get_loops("product")
    sch.decompose_reduction(block, i)
    sch.cache_write(block, 0, "local")
    sch.decompose_reduction(block, k)
    assert names(sch, [block]) == ["product_update_update"]
    check(sch, MATMUL)


@pytest.mark.parametrize(("part", "axis"), [(0, 0), (1, 0), (1, -1)])
def test_rfactor_of_a_row(part, axis):
    sch = lowered(SPMM)
    j, f = sch.get_loops("spmm1")
    refuse(sch, "must be the reduction", "rfactor", f, 0)
    refuse(sch, "no axis 5", "rfactor", j, 5)
    sch.rfactor(sch.split(j, [None, 2])[part], axis)
    assert names(sch, sch.get_child_blocks("spmm0")) == ["spmm1_rf", "spmm1"]
    check(sch, SPMM)


def test_rfactor_needs_a_reducer():
    horner = nest("horner", (4, 4), "B[i] = B[i] * 2 + A[i, j]", "B[i] = 0.0")
    sch = lowered(dense({"a": (4, 4), "b": (4,)}, {}, [horner], None))
    refuse(sch, "not a sum", "rfactor", sch.get_loops("horner")[1], 0)


def test_hide_buffer_access():
    sch = lowered(SPMM)
    sch.hide_buffer_access("spmm1", "read", ["Nbr_indices"])
    assert [region.source.name for region in sch.get("spmm1").reads] == ["W", "X"]
    refuse(sch, "'read' or 'write'", "hide_buffer_access", "spmm1", "both", [0])
    check(sch, SPMM)


def test_match_to_alloc(rng):
    nests = [nest("double", (8,), "B[i] = A[i] * 2"), nest("add", (8,), "C[i] = B[i] + 1")]
    sch = lowered(dense({"a": (8,), "b": (8,), "c": (8,)}, {}, nests, None))
    sch.match_to_alloc("double", "B")
    a, c = values(rng, 8), values(rng, 8)
    st.build(sch.mod)(a, c)
    np.testing.assert_allclose(c, a * 2 + 1, rtol=1e-6)
    refuse(lowered(CHAIN), "not a parameter", "match_to_alloc", "double", 0)
    refuse(lowered(IN_PLACE), "read before", "match_to_alloc", "scale", 0)


def test_reorder_block_iter_var():
    sch = lowered(MATMUL)
    refuse(sch, "once each", "reorder_block_iter_var", "product", [0, 1])
    sch.reorder_block_iter_var("product", [2, 0, 1])
    assert [int(it.dom.extent) for it in sch.get("product").iter_vars] == [6, 8, 4]
    check(sch, MATMUL)


@pytest.mark.parametrize("inner_init", [False, True])
def test_blockize(inner_init):
    sch = lowered(MATMUL)
    outer = sch.blockize(sch.get_loops("product")[1], inner_init)
    assert names(sch, [outer]) == ["product_o"]
    assert (sch.get("product").init is not None) == inner_init
    check(sch, MATMUL)


def test_inner_init_needs_the_whole_reduction():
    sch = lowered(MATMUL)
    _, inner = sch.split(sch.get_loops("product")[2], [None, 2])
    refuse(sch, "whole reduction", "blockize", inner, True)


def test_a_block_filter_leaves_other_nests_alone():
    sch = lowered(TWINS)
    sch.annotate("double", "mine", 1)
    sch.set_block_filter("mine")
    sch.compute_at(sch.reindex("double", "A"), sch.get_loops("double")[0])
    sch.transform_layout("double", "A_global", lambda i, j: (j, i))
    sch.unset_block_filter()
    assert names(sch, sch.get_child_blocks("root")) == ["A_global", "double", "add"]
    check(sch, TWINS)
