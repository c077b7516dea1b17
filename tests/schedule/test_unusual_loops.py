"""Loops that do not count 0, 1, 2 and on to their end."""

import textwrap

import numpy as np
import pytest

import sparsetir as st
from tests.kernels.snippets import function
from tests.schedule.subjects import refuse


def scheduled(*parts, sizes=""):
    arrays = "X = T.match_buffer(x, (16,))\nY = T.match_buffer(y, (16,))"
    return st.Schedule(function(f"x, y{sizes}", arrays, *parts))


def result(sch, *sizes):
    x, y = np.arange(1, 17, dtype="float32"), np.full(16, -1, "float32")
    st.build(sch.mod)(x, y, *sizes)
    return y.tolist()


def evens(name, store):
    return f"""
    for i in range(0, 16, 2):
        with T.sblock("{name}"):
            vi = T.axis.spatial(16, i)
            {store}
    """


def test_a_write_back_keeps_a_stride():
    sch = scheduled(evens("b", "Y[vi] = X[vi]"))
    sch.cache_write("b", "Y", "local")
    assert result(sch) == [-1 if i % 2 else i + 1 for i in range(16)]


def test_steps_that_would_lose_a_stride():
    sch = scheduled(evens("b", "Y[vi] = 1.0"), evens("c", "X[vi] = 1.0"))
    loops = [*sch.get_loops("b"), *sch.get_loops("c")]
    refuse(sch, "stride", "merge", *loops)
    refuse(sch, "stride", "loop_partition", loops[0], [3, None])
    refuse(sch, "stride", "transform_block_layout", "b", lambda i: (i // 4, i % 4))


def test_a_cache_follows_a_sliding_window():
    sch = scheduled("""
    for i in range(2):
        for j in range(i, i + 3):
            with T.sblock("b"):
                vi = T.axis.spatial(2, i)
                vj = T.axis.spatial(4, j)
                Y[vi * 2 + vj] = X[vj]
    """)
    sch.cache_read("b", "X", "local")
    assert result(sch)[:7] == [1, 2, 3, 2, 3, 4, -1]


def test_partial_results_are_numbered_from_zero():
    sch = scheduled("""
    for k in range(2):
        for j in range(2, 8):
            with T.sblock("b"):
                vk = T.axis.reduce(2, k)
                vj = T.axis.reduce((2, 8), j)
                Y[0] += X[vj + vk]
    """)
    for loop in sch.get_loops("b"):
        refuse(sch, "j must start at 0", "rfactor", loop, 0)


@pytest.mark.parametrize(
    "nest",
    [
        """
        for i in range(-1, 1):
            for j in range(3):
                with T.sblock("b"):
                    vi = T.axis.spatial((-1, 1), i)
                    vj = T.axis.spatial(3, j)
                    Y[vi + vj + 1] = X[vj]
        """,
        """
        for i, j in T.grid(3, 2):
            with T.sblock("b"):
                vi, vj = T.axis.remap("SS", [i, j])
                for k in range(2):
                    Y[vi * 2 + k] = Y[vi * 2 + k] * 2.0 + X[vj]
                for k in range(2, 4):
                    Y[vi * 2 + k] = Y[vi * 2 + k] * 3.0 + X[vj]
        """,
    ],
    ids=["negative", "inner"],
)
def test_reorder_sees_where_a_loop_starts(nest):
    sch = scheduled(nest)
    refuse(sch, "same element of Y", "reorder", *sch.get_loops("b")[::-1])


@pytest.mark.parametrize("extent", ["n - 3", "(n - 5) // 2", "T.min(n - 3, 4)"])
def test_two_empty_loops_fuse_to_an_empty_one(extent):
    nest = f"""
    for i, j in T.grid({extent}, {extent}):
        with T.sblock("b"):
            Y[0] += X[0]
    """
    sch = scheduled(nest, sizes=", n: T.int32")
    sch.fuse(*sch.get_loops("b"))
    assert result(sch, 1)[0] == -1


UNTIL_TWO = function(
    "x, y, n: T.int32",
    """
    X = T.match_buffer(x, (n,))
    Y = T.match_buffer(y, (n,))
    for i in range(n):
        if X[i] == 2.0:
            break
        with T.sblock("b"):
            vi = T.axis.spatial(n, i)
            Y[vi] = 1.0
    """,
)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_break_ends_the_whole_loop(target):
    x, y = np.arange(1 << 20, dtype="float32"), np.zeros(1 << 20, "float32")
    st.build(UNTIL_TWO, target)(x, y, x.size)
    assert np.flatnonzero(y).tolist() == [0, 1]


def test_a_loop_with_a_break_stays_whole_and_serial():
    sch = st.Schedule(UNTIL_TWO)
    (loop,) = sch.get_loops("b")
    refuse(sch, "may end early", "split", loop, [None, 4])
    sch.parallel(loop)
    with pytest.raises(st.ScheduleError, match="serial"):
        st.build(sch.mod)


@pytest.mark.parametrize("jump", ["break", "continue"])
@pytest.mark.parametrize("store", ["Y[i] = X[i]", "Y[0] += X[i]"])
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_jump_skips_what_follows(target, jump, store):
    loops = f"""
    for i in range(16):
        Y[i] += 1.0
        if X[i] > 2.0:
            if X[i] < 5.0:
                {jump}
            Y[i] += 2.0
        k = 0
        while k < 5:
            k += 1
            if k == 2:
                {jump}
            Y[i] += 4.0
        {store}
    """
    x, y, expected = np.arange(16, dtype="float32"), *np.zeros((2, 16), "float32")
    exec(textwrap.dedent(loops), {"X": x, "Y": expected})
    st.build(scheduled(loops).mod, target)(x, y)
    assert y.tolist() == expected.tolist()


def test_nothing_is_moved_around_a_continue():
    sch = scheduled("""
    for i in range(16):
        with T.sblock("b"):
            vi = T.axis.spatial(16, i)
            if X[vi] == 2.0:
                continue
            Y[vi] = X[vi]
    """)
    refuse(sch, "continue", "cache_write", "b", "Y", "local")
    refuse(sch, "continue", "add_unit_loop", "b")
    sch.parallel(sch.split(*sch.get_loops("b"), [None, 5])[0])
    assert result(sch) == [1, -1, *range(3, 17)]


def test_a_parameter_that_is_read_and_then_cleared_stays_one():
    sch = scheduled(evens("b", "Y[vi] = X[vi]; X[vi] = 0.0"))
    refuse(sch, "X is read before it is set", "match_to_alloc", "b", "X")


def test_a_replay_computes_at_the_loop_that_was_drawn():
    sch = scheduled("""
    for i, j in T.grid(4, 4):
        with T.sblock("b"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi * 4 + vj] = X[vj + vi]
    """)
    start, cache = sch.mod, sch.cache_read("b", "X", "local")
    sch.compute_at(cache, sch.sample_compute_location(cache))
    for seed in range(8):
        other = st.Schedule(start, seed=seed)
        sch.trace.apply_to_schedule(other)
        assert other.mod.script() == sch.mod.script()
