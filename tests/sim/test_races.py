import numpy as np
import pytest

from tests.sim.harness import fault_of, floats, read_only, run


def test_missing_barrier_between_warps():
    y = floats(64)
    report = fault_of(
        """
        __shared__ float S[64];
        S[t] = t;
        if (!bad) __syncthreads();
        Y[t] = S[t ^ 32];""",
        block=64,
        Y=y,
    )
    assert report == (
        "data race on shared S[32]\n"
        "  in kernel kernel\n"
        "  read by block (0, 0, 0), thread (0, 0, 0)\n"
        "  write by block (0, 0, 0), thread (32, 0, 0)"
    )
    assert y.tolist() == [t ^ 32 for t in range(64)]


def test_missing_barrier_before_a_tile_is_refilled():
    y = np.zeros(64, "float32")
    report = fault_of(
        """
        __shared__ float S[64];
        for (int tile = 1; tile <= 2; ++tile) {
          S[t] = tile;
          __syncthreads();
          Y[t] += S[63 - t];
          if (!bad) __syncthreads();
        }""",
        block=64,
        Y=y,
    )
    assert "data race on shared S[" in report
    assert (y == 3).all()


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("", "__syncwarp()"),
        ("__shfl_sync(~0u, t, 0)", "__syncwarp()"),
        ("__syncwarp(0xffu << (t & 24))", "__syncwarp(0xffffu << (t & 16))"),
    ],
)
def test_lanes_of_a_warp_are_ordered_only_by_their_syncwarp(wrong, right):
    y = floats(32)
    report = fault_of(
        f"""
        __shared__ float S[32];
        S[t] = t;
        if (bad) {wrong}; else {right};
        Y[t] = S[t ^ 8];""",
        Y=y,
    )
    assert "data race on shared S[" in report
    assert y.tolist() == [t ^ 8 for t in range(32)]


def test_syncwarp_does_not_order_two_warps():
    body = "if (t == 0) Y[0] = 7; if (bad) __syncwarp(); else __syncthreads(); Y[1 + t] = Y[0];"
    y = floats(65)
    assert "read by block (0, 0, 0), thread (32, 0, 0)" in fault_of(body, block=64, Y=y)
    assert (y == 7).all()


def test_order_carries_through_a_chain_of_syncwarps():
    y = floats(2)
    report = fault_of(
        """
        if (t == 0) Y[0] = 7;
        if (t < 2 && !bad) __syncwarp(3);
        if (t == 1 || t == 2) __syncwarp(6);
        if (t == 2) Y[1] = Y[0];""",
        Y=y,
    )
    assert "data race on global Y[0]" in report
    assert y[1] == 7


def test_a_write_races_with_any_one_of_many_readers():
    report = fault_of(
        """
        float seen = Y[0];
        unsigned mask = bad ? ~(1u << 5) : ~0u;
        if (mask >> t & 1) __syncwarp(mask);
        if (t == 31) Y[0] = seen + 1;""",
        Y=floats(1),
    )
    assert "read by block (0, 0, 0), thread (5, 0, 0)" in report


def test_blocks_are_never_ordered():
    body = "__syncthreads(); if (t == 3) Y[bad ? blockIdx.x : blockIdx.y * 2 + blockIdx.x] = 1;"
    report = fault_of(body, grid=(2, 2, 1), Y=floats(4))
    assert "write by block (0, 0, 0), thread (3, 0, 0)" in report
    assert "write by block (0, 1, 0), thread (3, 0, 0)" in report


def test_a_block_overwrites_what_an_earlier_one_read():
    body = (
        "float x = Y[0]; __syncthreads(); if (t == 0) Y[bad ? 2 - blockIdx.x : 1 + blockIdx.x] = x;"
    )
    assert "read by block (0, 0, 0)" in fault_of(body, grid=3, Y=floats(4))


def test_missing_atomic():
    y = np.zeros(32, "float32")
    report = fault_of("if (bad) Y[t] += 1; else atomicAdd(&Y[t], 1);", grid=5, Y=y)
    assert "data race on global Y[0]" in report
    assert (y == 5).all()


@pytest.mark.parametrize("plain", ["Y[0] = 0", "Y[1] = Y[0]"])
def test_an_atomic_races_with_a_plain_access(plain):
    body = f"if (t == 9) {plain}; if (!bad) __syncthreads(); atomicAdd(Y, 1);"
    assert "atomic update by" in fault_of(body, Y=floats(2))


def test_a_plain_read_may_seed_a_compare_and_swap():
    x = read_only(np.random.default_rng(0).normal(size=128).astype("float32"))
    y = np.full(1, -np.inf, "float32")
    report = fault_of(
        """
        int old = __float_as_int(Y[0]), assumed;
        do {
          assumed = old;
          int larger = __float_as_int(max(__int_as_float(old), X[blockIdx.x * 32 + t]));
          if (bad) atomicExch((int*)Y, larger);
          else old = atomicCAS((int*)Y, assumed, larger);
        } while (old != assumed);""",
        grid=4,
        X=x,
        Y=y,
    )
    assert "data race on global Y[0]" in report
    assert y[0] == x.max()


def test_races_are_found_byte_by_byte():
    body = "if (t == 0) *(int*)Y = 0; if (t == 1) Y[bad ? 3 : 4] = 1; if (t == 2) Y[5] = 1;"
    assert "data race on global Y[3]" in fault_of(body, Y=np.zeros(8, "uint8"))


def test_a_vector_races_with_a_scalar():
    body = "if (t == 0) *(float4*)Y = make_float4(1, 2, 3, 4); if (t == 1) Y[8] = Y[bad ? 3 : 4];"
    assert "data race on global Y[3]" in fault_of(body, Y=floats(9))


def test_overlapping_regions_race_and_share_their_writes():
    y = floats(33)
    body = "Y[t] = 7; if (!bad) __syncwarp(); Z[t] = X[t];"
    z = floats(32)
    assert "data race on global" in fault_of(body, Y=y, X=read_only(y[1:]), Z=z)
    assert z.tolist() == [7] * 31 + [32]


def test_dynamic_shared_memory_races():
    body = """
        extern __shared__ __align__(16) float S[];
        S[t] = t;
        if (!bad) __syncthreads();
        Y[t] = S[31 - t];"""
    y = floats(32)
    assert "data race on shared S[" in fault_of(body, dynamic=128, Y=y)
    assert (y == floats(32)[::-1]).all()


def test_each_block_has_its_own_shared_memory():
    y = floats(3)
    body = """
        __shared__ float S[1];
        if (t == blockIdx.x) S[0] = 10 + t;
        __syncthreads();
        if (t == 31) Y[blockIdx.x] = S[0];"""
    run(body, grid=3, Y=y)
    assert y.tolist() == [10, 11, 12]
