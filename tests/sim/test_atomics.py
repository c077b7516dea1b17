import ml_dtypes
import numpy as np
import pytest

from tests.sim.harness import run

INTEGERS = ["int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_add_and_exchange_return_the_old_value(dtype):
    y, added, exchanged = np.zeros(2, dtype), np.zeros(64, dtype), np.zeros(64, dtype)
    body = """
        int i = blockIdx.x * 32 + t;
        A[i] = atomicAdd(Y, 2);
        E[i] = atomicExch(Y + 1, i + 1);"""
    run(body, grid=2, Y=y, A=added, E=exchanged)
    assert sorted([*added, y[0]]) == list(range(0, 130, 2))
    assert sorted([*exchanged, y[1]]) == list(range(65))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_max_and_min(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 32, dtype)
    y = np.array([limits.min, limits.max], dtype)
    run("atomicMax(Y, X[t]); atomicMin(Y + 1, X[t]);", X=x, Y=y)
    assert y.tolist() == [x.max(), x.min()]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "uint32", "uint64"])
def test_one_compare_and_swap_wins(dtype):
    y, old = np.array([0, 99], dtype), np.zeros(32, dtype)
    run("O[t] = atomicCAS(Y, 0, t + 1);", Y=y, O=old)
    [winner] = np.flatnonzero(old == 0)
    assert y.tolist() == [winner + 1, 99]
    assert (np.delete(old, winner) == winner + 1).all()


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("float16", "unsigned short"), ("float32", "unsigned"), ("float64", "unsigned long long")],
)
def test_a_maximum_by_a_loop_that_starts_from_a_compare_and_swap(dtype, bits):
    x, y = np.random.default_rng(0).normal(size=128).astype(dtype), np.full(2, -9, dtype)
    body = f"""
        auto p = ({bits}*)Y;
        {bits} old = atomicCAS(p, 0, 0), assumed;
        do {{
          assumed = old;
          auto value = X[blockIdx.x * 64 + t];
          if (value < *(decltype(Y))&assumed) break;
          old = atomicCAS(p, assumed, *({bits}*)&value);
        }} while (old != assumed);"""
    run(body, grid=2, block=64, X=x, Y=y)
    assert y.tolist() == [x.max(), -9]


def test_a_histogram_in_shared_memory():
    x = np.random.default_rng(0).integers(0, 8, 96, "int32")
    y = np.zeros(8, "int32")
    body = """
        __shared__ int S[8];
        if (t < 8) S[t] = 0;
        __syncthreads();
        atomicAdd(S + X[t], 1);
        __syncthreads();
        if (t < 8) Y[t] = S[t];"""
    run(body, block=96, X=x, Y=y)
    assert (y == np.bincount(x)).all()


def test_a_sum_of_halves_rounds_at_each_step():
    y = np.array([2040], "float16")
    run("atomicAdd(Y, 1);", Y=y)
    assert y[0] == 2048
