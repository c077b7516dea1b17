"""Schedules for the GPU, in the simulator. Stock TVM gets most of them wrong without a word."""

import numpy as np
import pytest

import sparsetir as st
from tests.kernels import Case, garbage
from tests.kernels.snippets import floats, function, ints
from tests.kernels.structures import csr_arguments, pattern, values
from tests.schedule.subjects import SDDMM, SPMM, TRANSPOSED, check, dense, lowered, nest, refuse

BOTH = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])


def sampled(feat):
    def make(rng):
        mask, x, y = pattern(rng, 10, 12), values(rng, 10, feat), values(rng, 12, feat)
        arguments = {"x": x, "y": y, "out": garbage(mask.sum()), **csr_arguments(mask)}
        return arguments | {"feat": feat}, {"out": (x @ y.T)[mask]}

    return Case(SDDMM.func, make)


@pytest.fixture(scope="module")
def tuned_sddmm():
    sch = st.Schedule(SDDMM.func)
    sch.sparse_fuse("sddmm", sch.get_sp_iters("sddmm")[:2])
    sch = st.Schedule(st.lower_sparse_iter(sch.mod))
    entries, f = sch.get_loops("sddmm0")
    _, lanes, _ = sch.split(f, [None, 8, 4])
    block, warp = sch.split(entries, [None, 4])
    shares = sch.rfactor(lanes, 0)
    *_, step, lanes, vector = sch.get_loops(shares)
    sch.reorder(lanes, step, vector)
    sch.set_scope(shares, 0, "local")
    sch.reverse_compute_at("sddmm0", lanes)
    for buffer in "XY":
        copy = sch.cache_read(shares, buffer, "local")
        sch.compute_at(copy, step)
        sch.vectorize(sch.get_loops(copy)[-1])
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.bind(lanes, "threadIdx.x")
    return sch


@pytest.mark.parametrize("feat", [64, 37])
def test_sddmm_with_a_reduction_across_threads(tuned_sddmm, feat):
    assert "__shfl_xor_sync" in check(tuned_sddmm, sampled(feat), "cuda-sim").source


def test_sddmm_loads_128_bits(tuned_sddmm, rng):
    profile = st.build(tuned_sddmm.mod, "cuda-sim").profile(**sampled(64).make(rng)[0])
    assert set(profile.buffers["X"].loads.widths) == set(profile.buffers["Y"].loads.widths) == {16}


@BOTH
def test_vector_loads_of_a_misaligned_array(tuned_sddmm, target, rng):
    arguments, expected = sampled(64).make(rng)
    shifted = np.zeros(arguments["x"].size + 1, "float32")[1:].reshape(10, 64)
    shifted[...] = arguments["x"]
    st.build(tuned_sddmm.mod, target)(**arguments | {"x": shifted})
    np.testing.assert_allclose(arguments["out"], expected["out"], rtol=1e-4, atol=1e-5)


@BOTH
def test_a_bound_that_uses_a_loop_which_starts_past_0(target):
    body = """
        A = T.match_buffer(a, (5,))
        for i in range(2, 5):
            for j in range(i):
                with T.sblock("count"):
                    A[i] = A[i] + 1
        """
    case = Case(function("a", body), lambda _: ({"A": floats(*[0] * 5)}, {"A": [0, 0, 2, 3, 4]}))
    sch = lowered(case)
    outer, inner = sch.get_loops("count")
    refuse(sch, "counts 0, 1, 2", "split", outer, [None, 2])
    sch.split(inner, [None, 2])
    sch.parallel(outer) if target == "cpu" else sch.bind(outer, "threadIdx.x")
    check(sch, case, target)


def test_empty_rows_and_an_empty_grid():
    sch = lowered(SPMM)
    sch.bind(sch.get_loops("spmm0")[0], "blockIdx.x")
    sch.bind(sch.get_loops("spmm1")[1], "threadIdx.x")
    kernel = check(sch, SPMM, "cuda-sim")
    arrays = {"w": floats(), "x": garbage((3, 2)), "y": garbage((0, 2)), "indices": ints()}
    assert kernel.profile(**arrays, indptr=ints(0)).launches == ()


def test_scattered_rows_need_atomics():
    sch = lowered(TRANSPOSED)
    sch.bind(sch.get_loops("transposed1")[0], "threadIdx.x")
    refuse(sch, "race", "bind", sch.get_loops("transposed0")[0], "blockIdx.x")
    sch.annotate("transposed1", "atomic", True)
    sch.bind(sch.get_loops("transposed0")[0], "blockIdx.x")
    assert "atomicAdd" in check(sch, TRANSPOSED, "cuda-sim").source


def test_atomic_follows_the_write_back():
    sch = lowered(TRANSPOSED)
    j, f = sch.get_loops("transposed1")
    sch.annotate("transposed1", "atomic", True)
    back = sch.write_at(f, "transposed1", "Y", "local")
    sch.bind(sch.get_loops("transposed0")[0], "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    assert "atomic" in sch.get(back).annotations
    check(sch, TRANSPOSED, "cuda-sim")


def test_a_reduction_across_threads_keeps_the_guard_of_its_split():
    total = nest("total", (5, 11), "B[i] = B[i] + A[i, j]", "B[i] = 0.0")
    case = dense({"a": (5, 11), "b": (5,)}, {}, [total], lambda a, b: {"b": a.sum(axis=1)})
    sch = lowered(case)
    i, j = sch.get_loops("total")
    sch.bind(sch.split(i, [None, 4])[1], "threadIdx.y")
    sch.bind(sch.split(j, [None, 8])[1], "threadIdx.x")
    check(sch, case, "cuda-sim")


def test_a_gather_stops_at_the_end_of_its_row():
    sch = lowered(SPMM)
    j, f = sch.get_loops("spmm1")
    (chunk, entry), (tile, lane) = sch.split(j, [None, 4]), sch.split(f, [None, 4])
    sch.reorder(tile, chunk, entry, lane)
    sch.compute_at(sch.reindex_cache_read("spmm1", "X", "shared", lambda j, f: (j, f)), chunk)
    sch.bind(sch.get_loops("spmm0")[0], "blockIdx.x")
    sch.bind(lane, "threadIdx.x")
    check(sch, SPMM, "cuda-sim")


def test_rows_of_one_block_each_have_their_shared_cache():
    sch = lowered(SPMM)
    block, row = sch.split(sch.get_loops("spmm0")[0], [None, 4])
    j, f = sch.get_loops("spmm1")
    chunk, _ = sch.split(j, [None, 4])
    copy = sch.read_at(chunk, "spmm1", "W", "shared")
    sch.bind(block, "blockIdx.x")
    sch.bind(row, "threadIdx.y")
    sch.bind(sch.split(f, [None, 4])[1], "threadIdx.x")
    sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    assert "W_shared_ptr[16]" in check(sch, SPMM, "cuda-sim").source


def test_a_fused_loop_does_not_wrap():
    body = """
        A = T.match_buffer(a, (1,))
        for i, j in T.grid(n, n):
            with T.sblock("count"):
                A[0] = A[0] + 1
        """
    sch = st.Schedule(function("a, n: T.int32", body))
    sch.fuse(*sch.get_loops("count"))
    with pytest.raises(st.InputError, match="int64"):
        st.build(sch.mod)(floats(0), 2**16)


def test_a_test_guards_the_branch_after_it():
    body = """
        A = T.match_buffer(a, (2,))
        B = T.match_buffer(b, (4,))
        for i in T.thread_binding(4, thread="threadIdx.x"):
            if i >= 2 or T.if_then_else(A[i] > 0, A[i], T.float32(0)) > 1:
                B[i] = 1
        """
    b = floats(0, 0, 0, 0)
    st.build(function("a, b", body), "cuda-sim")(floats(2, 1), b)
    assert b.tolist() == [1, 0, 1, 1]
