import numpy as np
import pytest

from tests.sim.harness import fault_of, floats, run, switch

LANES = np.arange(32)


def test_every_thread_of_a_three_dimensional_launch_runs_once():
    y = np.zeros(24 * 30, "int32")
    body = """
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t;
        Y[i] += i;"""
    run(body, grid=(2, 3, 4), block=(5, 3, 2), Y=y)
    assert (y == np.arange(y.size)).all()


def test_a_tree_reduction_in_the_largest_block():
    x, y = floats(1024), floats(1)
    body = """
        __shared__ float S[1024];
        alignas(4) float own[1];
        own[0] = X[t];
        __syncthreads();
        S[t] = own[0];
        for (int half = 512; half; half /= 2) {
          __syncthreads();
          if (t < half) S[t] += S[t + half];
        }
        if (t == 0) Y[0] = S[0];"""
    run(body, block=1024, X=x, Y=y)
    assert y[0] == x.sum()


def test_a_thread_returns_before_the_barrier():
    assert fault_of("if (bad && t == 40) return; __syncthreads();", block=64) == (
        "divergent barrier: __syncthreads at line 3 is not reached by thread (40, 0, 0), "
        "which has returned\n  in kernel kernel, block (0, 0, 0), thread (0, 0, 0)"
    )


def test_threads_wait_at_different_barriers():
    body = "if (bad ? t < 32 : blockIdx.x) __syncthreads();\nelse __syncthreads();"
    assert "thread (32, 0, 0), which waits at line 4" in fault_of(body, grid=2, block=64)


def test_a_barrier_in_a_loop_of_uneven_length():
    body = "for (int i = 0; i < 2 + (bad ? t / 16 : blockIdx.x); ++i) __syncthreads();"
    assert fault_of(body, grid=2).startswith("divergent barrier")


def test_a_lane_of_the_mask_waits_elsewhere():
    report = fault_of("if (t < 16) __syncwarp(bad ? ~0u : 0xffff); __syncthreads();")
    assert report.startswith("divergent warp: __syncwarp with mask 0xffffffff at line 3")
    assert "lane 31, which waits in __syncthreads" in report


def test_lanes_disagree_on_the_mask():
    report = fault_of("__shfl_sync(bad && t == 0 ? 3 : ~0u, t, 0);")
    assert report.startswith("divergent warp")


@pytest.mark.parametrize("call", ["__syncwarp(3)", "__shfl_sync(3, t, 0)"])
def test_a_caller_outside_the_mask(call):
    assert "called by lane 2, which is outside" in fault_of(f"if (t < 2 + bad) {call};")


def test_a_shuffle_from_outside_the_mask():
    report = fault_of("if (t < 8) __shfl_xor_sync(0xff, t, bad ? 8 : 4);")
    assert "reads lane 8, which is outside the mask" in report


@pytest.mark.parametrize("block", [20, 32])
def test_nobody_waits_for_a_lane_that_is_gone_but_nobody_may_read_it(block):
    y = floats(20)
    body = "if (t >= 20) return; __syncwarp(); Y[t] = __shfl_sync(~0u, t, 19 + bad);"
    assert "reads lane 20, which is not running" in fault_of(body, block=block, Y=y)
    assert (y == 19).all()


def test_a_bad_width():
    assert "has width 12" in fault_of("__shfl_sync(~0u, t, 0, bad ? 12 : 16);")


SOURCE_LANES = {
    "__shfl_sync(~0u, x, 11, 8)": LANES // 8 * 8 + 3,
    "__shfl_up_sync(~0u, x, 3, 16)": np.where(LANES % 16 < 3, LANES, LANES - 3),
    "__shfl_down_sync(~0u, x, 3, 16)": np.where(LANES % 16 > 12, LANES, LANES + 3),
    "__shfl_xor_sync(~0u, x, 5)": LANES ^ 5,
}


@pytest.mark.parametrize("call", SOURCE_LANES)
@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_shuffles(call, dtype):
    x = np.random.default_rng(0).uniform(-1000, 1000, 64).astype(dtype)
    expected = x.reshape(2, 32)[:, SOURCE_LANES[call]].ravel()
    body = "auto x = X[t];" + switch(f"X[t] = {text};" for text in SOURCE_LANES)
    run(body, bad=list(SOURCE_LANES).index(call), block=64, X=x)
    assert (x == expected).all()


def test_groups_of_a_warp_shuffle_independently():
    x = floats(32)
    body = """
        for (int round = 0; round <= t / 8; ++round) {
          float sum = t;
          for (int step = 4; step; step /= 2) sum += __shfl_xor_sync(0xffu << (t & 24), sum, step);
          X[t] += sum;
        }"""
    run(body, X=x)
    sums = LANES.reshape(4, 8).sum(axis=1) * [1, 2, 3, 4]
    assert (x == LANES + sums.repeat(8)).all()


@pytest.mark.parametrize("size", [2, 4, 8, 16, 32])
def test_groups_loop_unevenly_while_others_have_returned(size):
    trips = np.arange(64 // size, dtype="int32") * 5 % 3 + (size == 32)
    y = np.zeros((2, 64), "float32")
    body = """
        int size = N[0], trips = T[t / size];
        unsigned mask = ~0u >> (32 - size) << (t & 31 & -size);
        if (!trips) return;
        for (int trip = 0; trip < trips; ++trip) {
          float all = t, first = t;
          for (int step = size / 2; step; step /= 2) {
            all += __shfl_xor_sync(mask, all, step);
            first += __shfl_down_sync(mask, first, step);
          }
          Y[t] += all;
          Y[64 + t] += __shfl_sync(mask, first, 0, size);
        }"""
    run(body, block=64, N=np.array([size], "int32"), T=trips, Y=y)
    assert (y == (floats(64).reshape(-1, size).sum(axis=1) * trips).repeat(size)).all()


def test_a_shift_from_outside_the_mask_gives_nan():
    x = floats(8)
    body = """
        for (int step = 4; step; step /= 2) X[t] += __shfl_down_sync(__activemask(), X[t], step);"""
    run(body, block=8, X=x)
    assert x[0] == 28
    assert np.isnan(x[1:]).all()


def test_the_active_mask_follows_a_branch():
    y = np.zeros(64, "uint32")
    run("if (t % 2) Y[t] = __activemask();\nY[32 + t] = __activemask();", Y=y)
    assert y.tolist() == [0, 0xAAAAAAAA] * 16 + [0xFFFFFFFF] * 32
