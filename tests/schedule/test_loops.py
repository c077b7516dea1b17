"""Splitting, joining, ordering and marking loops."""

import pytest

import sparsetir as st
from tests.kernels import garbage
from tests.kernels.snippets import floats, ints
from tests.schedule.subjects import (
    CHAIN,
    ELL,
    MATMUL,
    SPMM,
    TRANSPOSED,
    check,
    dense,
    extents,
    lowered,
    nest,
    refuse,
)

OVERLAP = dense({"a": (4, 4), "b": (8,)}, {}, [nest("b", (4, 4), "B[i + j] = A[i, j]")], None)


def test_split_reorder_and_fuse():
    sch = lowered(MATMUL)
    i, j, k = sch.get_loops("product")
    (i0, i1), (k0, k1) = sch.split(i, [None, 3]), sch.split(k, [4, None])
    sch.reorder(k0, i0, j, k1, i1)
    sch.fuse(i0, j)
    sch.add_unit_loop("product")
    assert extents(sch, "product") == ["4", "12", "2", "3", "1"]
    check(sch, MATMUL)


@pytest.mark.parametrize("factors", [[None, 3], [2, None], [None, 2, 2]])
def test_split_of_a_row(factors):
    sch = lowered(SPMM)
    assert len(sch.split(sch.get_loops("spmm1")[0], factors)) == len(factors)
    check(sch, SPMM)


@pytest.mark.parametrize(
    ("factors", "reason"),
    [
        ([None, None], "at most one"),
        ([None, 0], "positive"),
        ([None, 1.5], "positive"),
        ([4, 4], "may not cover"),
        ([], "must be a list"),
        ([None, 2**20, 2**20], "can count"),
    ],
)
def test_bad_factors(factors, reason):
    sch = lowered(SPMM)
    refuse(sch, reason, "split", sch.get_loops("spmm1")[0], factors)


def test_loops_that_cannot_be_joined_or_swapped():
    sch = lowered(SPMM)
    (i,), (j, f) = sch.get_loops("spmm0"), sch.get_loops("spmm1")
    refuse(sch, "sparse_fuse", "fuse", i, j)
    refuse(sch, "sparse_reorder", "reorder", f, i)
    refuse(sch, "twice", "reorder", f, f)
    refuse(sch, "no thread axis", "bind", i, "warp")
    sch.unroll(f)
    refuse(sch, "already bound", "split", f, [None, 2])


def test_an_order_that_matters_is_kept():
    sch = lowered(OVERLAP)
    refuse(sch, "same element of B", "reorder", *sch.get_loops("b")[::-1])


def test_lift_loop():
    sch = lowered(SPMM)
    j, f = sch.get_loops("spmm1")
    refuse(sch, "depends on block spmm0", "lift_loop", j)
    refuse(sch, "whole body", "lift_loop", f)
    sch.reorder(f, j)
    sch.lift_loop(f)
    assert extents(sch, "spmm0") == ["rows", "feat"]
    check(sch, SPMM)


def test_parallel_vectorize_and_unroll():
    sch = lowered(SPMM)
    (i,), (j, f) = sch.get_loops("spmm0"), sch.get_loops("spmm1")
    sch.parallel(i)
    sch.unroll(sch.split(j, [None, 2])[1])
    sch.vectorize(sch.split(f, [None, 4])[1])
    assert "<4 x float>" in check(sch, SPMM).source


@pytest.mark.parametrize("step", [("parallel",), ("vectorize",), ("bind", "blockIdx.x")])
def test_a_reduction_does_not_run_at_once(step):
    sch = lowered(SPMM)
    refuse(sch, "would race", step[0], sch.get_loops("spmm1")[0], *step[1:])


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_an_atomic_reduction_does(target):
    sch = lowered(ELL)
    sch.annotate("ellmm0", "atomic", True)
    _, j, _ = sch.get_loops("ellmm0")
    sch.parallel(j) if target == "cpu" else sch.bind(j, "blockIdx.x")
    assert {"cpu": "sparsetir_swap", "cuda-sim": "atomicAdd"}[target] in check(
        sch, ELL, target
    ).source


def test_a_parallel_scatter_needs_distinct_ids():
    sch = lowered(TRANSPOSED)
    sch.parallel(sch.get_loops("transposed1")[0])
    kernel = check(sch, TRANSPOSED)
    arrays = {"w": floats(1, 2), "x": garbage((1, 3)), "y": garbage((2, 3))}
    with pytest.raises(st.InputError, match=r"distinct|repeat"):
        kernel(**arrays, indptr=ints(0, 2), indices=ints(1, 1))


def test_build_finds_a_race():
    sch = lowered(OVERLAP)
    sch.parallel(sch.get_loops("b")[0])
    with pytest.raises(st.ScheduleError, match="race"):
        st.build(sch.mod)


def test_loop_annotations_are_kept_and_ignored():
    sch = lowered(CHAIN)
    rows, _ = sch.get_loops("add")
    sch.annotate(rows, "software_pipeline_stage", [0, 1])
    assert list(sch.get(rows).annotations["software_pipeline_stage"]) == [0, 1]
    check(sch, CHAIN)
