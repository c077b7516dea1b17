"""The primitives of stage I."""

import pytest

import sparsetir as st
from tests.kernels.snippets import function
from tests.schedule.subjects import CSR, CSR_PARAMETERS, SDDMM, SPMM, check, refuse


def start(case, name):
    sch = st.Schedule(case.func)
    iteration = sch.get_sparse_iteration(name)
    return sch, iteration, sch.get_sp_iters(iteration)


def test_sparse_reorder():
    sch, spmm, (i, j, f) = start(SPMM, "spmm")
    sch.sparse_reorder(spmm, [f, i, j])
    assert [var.axis.name for var in sch.get(spmm).sp_iter_vars] == ["Feat", "Row", "Nbr"]
    check(sch, SPMM)


@pytest.mark.parametrize(("case", "name"), [(SDDMM, "sddmm"), (SPMM, "spmm")])
def test_sparse_fuse(case, name):
    sch, iteration, (i, j, _) = start(case, name)
    sch.sparse_fuse(iteration, [i, j])
    assert "T.fuse(" in sch.mod["main"].script()
    check(sch, case)


def test_refusals():
    sch, spmm, (i, j, f) = start(SPMM, "spmm")
    foreign = start(SDDMM, "sddmm")[2][0]
    refuse(sch, "once", "sparse_reorder", spmm, [i, j])
    refuse(sch, "not a variable", "sparse_reorder", spmm, [foreign, j, f])
    refuse(sch, "parent", "sparse_reorder", spmm, [j, i, f])
    refuse(sch, "follow one another", "sparse_fuse", spmm, [i, f])
    refuse(sch, "parent|child", "sparse_fuse", spmm, [j, f])
    refuse(sch, "it has 'spmm'", "get_sparse_iteration", "other")
    refuse(sch, "lower_sparse_iter", "get_block", "spmm0")


def test_the_last_store_must_stay_last():
    body = """
        Y = T.match_buffer(y, (64,))
        with T.sp_iter([I, J, F], "SSS", "last") as [i, j, f]:
            Y[j + f] = W[i, j]
        """
    sch = st.Schedule(function(f"y, {CSR_PARAMETERS}", CSR, body))
    i, j, f = sch.get_sp_iters("last")
    refuse(sch, "same element of Y", "sparse_reorder", "last", [f, i, j])


def test_annotations_reach_the_iteration():
    sch, spmm, _ = start(SPMM, "spmm")
    sch.annotate(spmm, "mine", 3)
    assert sch.get(spmm).annotations["mine"] == 3
    sch.unannotate(spmm, "mine")
    assert "mine" not in sch.get(spmm).annotations
