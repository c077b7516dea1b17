import os
import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

from sparsetir import InputError, ToolchainError
from sparsetir.sim import Region, Simulator
from tests.sim.harness import fault_of, floats, read_only, run

SPMM = """
    alignas(4) float sum[1];
    sum[0] = 0;
    for (int p = P[blockIdx.x]; p < P[blockIdx.x + 1]; ++p) sum[0] += W[p] * X[J[p] * 128 + t];
    Y[blockIdx.x * 128 + t] = sum[0];"""


def test_spmm():
    rng = np.random.default_rng(0)
    a = scipy.sparse.random(2700, 2700, 11_000 / 2700**2, "csr", "float32", rng)
    x = rng.normal(size=(2700, 128)).astype("float32")
    y = np.full_like(x, np.nan)
    inputs = {"P": a.indptr, "J": a.indices, "W": a.data, "X": x}
    inputs = {name: read_only(array.copy()) for name, array in inputs.items()}
    run(SPMM, grid=2700, block=128, unset=["Y"], Y=y, **inputs)
    np.testing.assert_allclose(y, a @ x, atol=1e-5)


@pytest.mark.xfail(platform.machine() != "x86_64", reason="only x86 traps", strict=True)
def test_division_by_zero():
    y = np.zeros(32, "int32")
    report = fault_of("Y[t] = 64 / (bad ? t - 5 : 2);", Y=y)
    assert report.startswith("integer division by zero")
    assert "thread (5, 0, 0)" in report
    assert (y == 32).all()


def test_an_endless_loop():
    assert fault_of("while (bad) {}").startswith("endless loop")


def test_ctrl_c_ends_a_run():
    y, body = floats(1), "atomicAdd(Y, 1);"
    run(body, Y=y)
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            run(body, grid=2**31 - 1, block=1024, Y=y)
    finally:
        signal.signal(signal.SIGINT, outer)
    run(body, Y=y)
    assert y[0] == 64


def test_python_threads_may_run_at_once():
    def count(blocks):
        y = floats(1)
        run("atomicAdd(Y, 1);", grid=blocks, Y=y)
        return y[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, range(500, 508))) == [32 * n for n in range(500, 508)]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("int x = missing;", "missing"),
        ("int x;", "__tvm_ffi_run"),
        ("void f() { __shared__ int a[2], b[2]; }", "on a line of its own"),
    ],
)
def test_a_source_that_cannot_be_loaded(source, reason):
    with pytest.raises(ToolchainError, match=reason):
        Simulator(source)


@pytest.mark.parametrize(("argument", "reason"), [("1", "not str"), (2**64, "64 bits")])
def test_a_bad_argument(argument, reason):
    with pytest.raises(InputError, match=reason):
        run("", dynamic=argument)


@pytest.mark.parametrize("fields", [(0, 4, 4), (64, -4, 4), (64, 4, 0), (2**64, 4, 4)])
def test_a_bad_region(fields):
    with pytest.raises(InputError, match="name='X'"):
        Region("X", *fields, writable=True)
