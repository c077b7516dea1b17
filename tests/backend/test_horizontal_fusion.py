import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetir as st
from tests.kernels.snippets import floats, function, ints

HEAD = """
    T.func_attr({"horizontal_fuse": True})
    O = T.dense_fixed(1)
    N = T.dense_fixed(n)
    P = T.sparse_fixed(O, (n, p), first, sorted=False)
    Q = T.sparse_fixed(O, (n, q), second, sorted=False)
    X = T.match_sparse_buffer(x, (N,))
    Y = T.match_sparse_buffer(y, (N,))
    with T.sp_iter([N], "S", "fill") as [i]:
        Y[i] = 1000.0
    """
UPDATES = """
    with T.sp_iter([O, P], "SS", "once") as [o, i]:
        Y[i] += X[i]
    with T.sp_iter([O, Q], "SS", "twice") as [o, i]:
        Y[i] += 2.0 * X[i]
    """
PARAMS = "x, y, first, second, n: T.int32, p: T.int32, q: T.int32"


def scheduled(target, atomic):
    sch = st.Schedule(st.lower_sparse_iter(function(PARAMS, HEAD, UPDATES)))
    for name, threads in [("once0", 32), ("twice0", 64)]:
        if atomic:
            sch.annotate(name, "atomic", True)
        loop = sch.get_loops(name)[-1]
        if target == "cpu":
            sch.parallel(loop)
        else:
            block, thread = sch.split(loop, [None, threads])
            sch.bind(block, "blockIdx.x")
            sch.bind(thread, "threadIdx.x")
    return st.build(sch.mod, target)


@pytest.fixture(params=["cpu", "cuda-sim"])
def target(request):
    return request.param


def test_updates_of_different_rows_share_a_launch_after_the_fill(target):
    kernel, x, y = scheduled(target, False), floats(1, 10, 100), floats(7, 7, 7)
    kernel(x=x, y=y, first=ints(2), second=ints(0))
    assert_array_equal(y, [1002, 1000, 1100])
    kernel(x=x, y=y, first=ints(), second=ints(1))
    assert_array_equal(y, [1000, 1020, 1000])
    if target == "cuda-sim":
        assert len(kernel.profile(x=x, y=y, first=ints(2), second=ints(0)).launches) == 2

    y[:] = 7
    with pytest.raises(st.InputError, match=r"must share no row.* both hold 2"):
        kernel(x=x, y=y, first=ints(2), second=ints(0, 2))
    assert_array_equal(y, [7, 7, 7])


def test_atomic_updates_may_share_rows(target):
    """Enough of them that the CPU's threads meet, and a plain update would be lost."""
    count = 500_000 if target == "cpu" else 100
    kernel, x, y = scheduled(target, True), floats(1, 2, 3), floats(7, 7, 7)
    ids = np.arange(2 * count, dtype="int32") % 2
    kernel(x=x, y=y, first=ids, second=ids + 1)
    assert_array_equal(y, 1000 + count * floats(1, 2 + 4, 6))
    if target == "cuda-sim":
        assert len(kernel.profile(x=x, y=y, first=ids, second=ids).launches) == 2


def test_a_producer_launches_before_its_consumers(target):
    body = """
        T.func_attr({"horizontal_fuse": True})
        N = T.dense_fixed(300)
        X = T.match_sparse_buffer(x, (N,))
        Y = T.match_sparse_buffer(y, (N,))
        Z = T.match_sparse_buffer(z, (N,))
        Doubled = T.alloc_sparse_buffer((N,), "float32")
        with T.sp_iter([N], "S", "produce") as [i]:
            Doubled[i] = 2.0 * X[i]
        with T.sp_iter([N], "S", "reverse") as [i]:
            Y[i] = Doubled[299 - i]
        with T.sp_iter([N], "S", "add") as [i]:
            Z[i] = Doubled[i] + 1.0
        """
    kernel, x = st.build(function("x, y, z", body), target), np.arange(300, dtype="float32")
    y, z = np.empty_like(x), np.empty_like(x)
    kernel(x, y, z)
    assert_array_equal([y, z], [2 * x[::-1], 2 * x + 1])
    if target == "cuda-sim":
        assert len(kernel.profile(x, y, z).launches) == 2
