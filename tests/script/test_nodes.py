"""The nodes that a user can inspect."""

from tvm import tirx

import sparsetir as st
from sparsetir import ir
from tests.kernels import CASES


def test_axes():
    axes = ir.axes(CASES["spmm_srbcrs"].func)
    assert all(isinstance(axis, st.Axis) for axis in axes.values())
    groups, columns = axes["JO"], axes["JI"]
    assert [axis.kind for axis in columns.chain] == [
        "dense_fixed",
        "dense_variable",
        "sparse_fixed",
    ]
    assert (groups.indptr, groups.indices, groups.nnz.name) == ("indptr", None, "groups")
    assert (columns.parent, columns.indices, columns.nnz_cols.value) == (groups, "indices", 2)
    assert (columns.length.name, columns.idtype, columns.sorted) == ("cols", "int32", True)


def test_buffers():
    weights = ir.sparse_buffers(CASES["spmm_bsr"].func)["W"]
    assert isinstance(weights, st.SparseBuffer)
    assert [axis.name for axis in weights.axes] == ["I", "J", "BI", "BJ"]
    assert [size.name for size in weights.shape] == ["nnz", "size", "size"]
    assert (weights.dtype, weights.scope) == ("float32", "global")


def test_an_iteration():
    (iteration,) = ir.sparse_iterations(CASES["spmm_bsr"].func)
    assert isinstance(iteration, st.SparseIteration)
    assert (iteration.name, iteration.annotations) == ("bsrmm", {"origin": "blocks"})
    assert isinstance(iteration.init, tirx.BufferStore)
    assert isinstance(iteration.body.value, tirx.Add)
    assert all(isinstance(var, st.SpIterVar) for var in iteration.sp_iter_vars)
    reductions = [(var.name, var.axis.name) for var in iteration.sp_iter_vars if var.is_reduction]
    assert reductions == [("bj", "BJ"), ("j", "J")]


def test_fused_and_attached_variables():
    (fused,) = ir.sparse_iterations(CASES["sddmm_fused"].func)
    assert [var.fused for var in fused.sp_iter_vars] == [False, True, False]
    (hops,) = ir.sparse_iterations(CASES["two_hop"].func)
    _, near, far, _ = hops.sp_iter_vars
    assert (near.attached_to, far.attached_to) == (None, near.axis)


def test_nested_iterations_are_listed_as_written():
    iterations = ir.sparse_iterations(CASES["row_softmax"].func)
    assert [iteration.name for iteration in iterations] == ["softmax", "peak", "total", "divide"]


def test_specialize_reaches_the_axes():
    func = CASES["spmm_csr"].func
    fixed = func.specialize({param: 32 for param in func.params if param.name == "feat"})
    assert ir.axes(fixed)["Feat"].length.value == 32
