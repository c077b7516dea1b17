"""Handles, names, copies, traces and modules."""

import numpy as np
import pytest
from tvm import IRModule
from tvm.ir import assert_structural_equal

import sparsetir as st
from tests.schedule.subjects import CHAIN, MATMUL, SPMM, extents, lowered, names, refuse


def test_blocks_are_found_by_their_relations():
    sch = lowered(MATMUL)
    assert names(sch, sch.get_child_blocks("root")) == ["product", "bias"]
    assert names(sch, sch.get_output_blocks(sch.get_sblock("root"))) == ["bias"]
    assert names(sch, sch.get_producers("bias")) == ["product"]
    assert names(sch, sch.get_consumers("product")) == ["bias"]
    assert names(sch, sch.get_child_blocks(sch.get_loops("bias")[0])) == ["bias"]
    assert sch.get_sref(sch.get_block("bias")).stmt.name_hint == "bias"


def test_a_name_does_what_an_index_does():
    by_name, by_index = lowered(SPMM), lowered(SPMM)
    by_name.cache_read("spmm1", "X", "local")
    by_name.cache_write("spmm1", "Y", "local")
    by_index.cache_read(by_index.get_block("spmm1"), 1, "local")
    by_index.cache_write(by_index.get_block("spmm1"), 0, "local")
    assert_structural_equal(by_name.mod, by_index.mod)


@pytest.mark.parametrize(
    ("reason", "step"),
    [
        ("its blocks are spmm0, spmm1", ("get_block", "spmm")),
        ("0: W, 1: X, 2: Nbr_indices", ("cache_read", "spmm1", "Q", "local")),
        ("and not 3", ("cache_read", "spmm1", 3, "local")),
        ("no storage scope", ("cache_read", "spmm1", "X", "near")),
        ("expected a loop", ("parallel", "spmm1")),
        ("expected a block", ("get_loops", 3)),
        ("at least one loop", ("fuse",)),
        ("stage I", ("get_sparse_iteration", "spmm")),
        ("no annotation", ("unannotate", "spmm1", "mine")),
        ("there is no 'other'", ("work_on", "other")),
    ],
)
def test_mistakes_are_named(reason, step):
    refuse(lowered(SPMM), reason, *step)


def test_only_functions_are_scheduled():
    with pytest.raises(st.ProgramError, match="not a str"):
        st.Schedule("spmm")


def test_a_replaced_loop_is_gone():
    sch = lowered(CHAIN)
    rows, _ = sch.get_loops("add")
    sch.split(rows, [None, 2])
    refuse(sch, "is gone", "unroll", rows)


def test_a_step_of_two_parts_is_undone_whole():
    sch = lowered(SPMM)
    entries, _ = sch.get_loops("spmm1")
    refuse(sch, "reduction", "write_at", entries, "spmm1", "Y", "local")


def test_a_copy_goes_its_own_way():
    sch = lowered(CHAIN)
    rows, _ = sch.get_loops("add")
    other = sch.copy()
    other.split(rows, [None, 2])
    sch.split(rows, [None, 4])
    assert type(other) is st.Schedule
    assert (extents(sch, "add"), extents(other, "add")) == (["2", "4", "6"], ["4", "2", "6"])
    assert len(sch.trace) == len(other.trace)


def test_a_trace_replays_and_prints_as_python():
    sch = lowered(SPMM)
    _, features = sch.get_loops("spmm1")
    sch.vectorize(sch.split(features, factors=[None, 4])[1])
    sch.enter_postproc()
    early = sch.mod
    sch.annotate("spmm1", "mine", 1)
    replayed, printed, stopped = (lowered(SPMM) for _ in range(3))
    sch.trace.apply_to_schedule(replayed)
    exec(str(sch.trace), {"sch": printed})
    sch.trace.apply_to_schedule(stopped, remove_postproc=True)
    assert_structural_equal(replayed.mod, sch.mod)
    assert_structural_equal(printed.mod, sch.mod)
    assert_structural_equal(stopped.mod, early)


def test_each_function_of_a_module_is_scheduled_by_itself():
    module = IRModule({"chain": CHAIN.func, "spmm": st.lower_sparse_iter(SPMM.func)})
    sch = st.Schedule(module)
    refuse(sch, "work_on", "get_block", "add")
    rows, _ = sch.get_loops(sch.get_block("add", func_name="chain"))
    sch.work_on("spmm")
    sch.split(rows, [None, 3])
    assert_structural_equal(sch.mod["spmm"], module["spmm"])
    sch.cache_write("spmm1", "Y", "local")
    assert sch.func_working_on.name_hint == "spmm"
    assert extents(sch, sch.get_block("add", "chain")) == ["3", "3", "6"]
    CHAIN.check(st.build(sch.mod["chain"]), np.random.default_rng(0))
    SPMM.check(st.build(sch.mod["spmm"]), np.random.default_rng(0))


def test_loops_of_two_functions_do_not_mix():
    sch = st.Schedule(IRModule({"chain": CHAIN.func, "matmul": MATMUL.func}))
    first = sch.get_loops(sch.get_block("add", "chain"))[0]
    second = sch.get_loops(sch.get_block("bias", "matmul"))[0]
    refuse(sch, "different functions", "compute_at", sch.get_block("product", "matmul"), first)
    refuse(sch, "different functions", "merge", first, second)
