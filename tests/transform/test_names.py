"""Schedules find blocks and buffers by these names."""

import pytest

import sparsetir as st
from sparsetir._tvm import rewrite
from sparsetir._tvm.nodes import Block
from sparsetir.ir.program import decode
from tests.kernels import CASES
from tests.transform.passes import at_stage


def lowered(name):
    return at_stage(CASES[name].func, 2)


def blocks(name):
    return {b.name_hint: b for b in rewrite.find(decode(lowered(name)).body, Block)}


def names(regions):
    return [region.source.name for region in regions]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("spmm_csr", ["spmm0", "spmm1"]),
        ("spmm_ell", ["ellmm0"]),
        ("sddmm", ["sddmm0", "sddmm1"]),
        ("sddmm_fused", ["binary_search_block_0_0", "sddmm0"]),
        ("segment_sum_4_levels", [f"segment_sum{depth}" for depth in range(4)]),
        ("spmm_transposed", ["transposed_fill", "transposed0", "transposed1"]),
    ],
)
def test_blocks(name, expected):
    assert list(blocks(name)) == expected


def test_index_arrays_and_the_update():
    func = lowered("spmm_csr")
    assert [p.name for p in func.params[:5]] == ["W", "X", "Y", "Nbr_indptr", "Nbr_indices"]
    text = func.script()
    assert "Y[vi, vf] = Y[vi, vf] + W[vi, vj] * X[Nbr_indices[vi, vj], vf]" in text
    assert "Nbr_indptr[vi + 1] - Nbr_indptr[vi]" in text


def test_regions_are_listed_as_printed():
    update = blocks("spmm_csr")["spmm1"]
    assert names(update.reads) == ["W", "X", "Nbr_indices"]
    assert names(update.writes) == ["Y"]
    assert update.init is not None


def test_row_search():
    found = blocks("sddmm_fused")
    search = found["binary_search_block_0_0"]
    assert search.annotations["preprocess"]
    assert (names(search.reads), names(search.writes)) == (["J_indptr"], ["mid_0"])
    assert names(found["sddmm0"].reads) == ["X", "mid_0", "Y", "J_indices"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_levels(stage):
    assert at_stage(CASES["spmm_csr"].func, stage).attrs["sparse_tir_level"] == 3 - stage


@pytest.mark.parametrize(
    ("lower", "stage", "message"),
    [
        (st.lower_sparse_iter, 2, "takes stage I, but csrmm is at stage II"),
        (st.lower_sparse_buffer, 1, "at stage I; call lower_sparse_iter first"),
        (st.lower_sparse_buffer, 3, "takes stage II, but csrmm is at stage III"),
    ],
)
def test_a_wrong_stage_is_named(lower, stage, message):
    with pytest.raises(st.ProgramError, match=message):
        lower(at_stage(CASES["spmm_csr"].func, stage))
