"""Each count, on a kernel small enough to work it out on paper."""

import numpy as np
import pytest
from tvm import tirx

from sparsetir import SimulationError
from sparsetir.sim import Simulator, Traffic, Work
from tests.sim.harness import aligned, floats, profile, read_only, region, switch
from tests.sim.tvm_sources import THREADS, generate, vectorized

NOTHING = Traffic({}, 0, 0, 0)
SHARED = "\n__shared__ alignas(16) float S[1024];\n"


def profile_case(cases, statement, prefix="", **options):
    arrays = {"X": read_only(floats(2048)), "Y": floats(2048)} | options
    return profile(prefix + switch(cases), bad=list(cases).index(statement), **arrays)


# Requests by width, accesses, sectors and bytes used.
LOADS = {
    "float x = X[t];": ({4: 1}, 32, 4, 128),
    "float x = X[31 - t];": ({4: 1}, 32, 4, 128),
    "float x = X[t + 1];": ({4: 1}, 32, 5, 128),
    "float x = X[t * 2];": ({4: 1}, 32, 8, 128),
    "float x = X[t * 8];": ({4: 1}, 32, 32, 128),
    "float x = X[0];": ({4: 1}, 32, 1, 4),
    "float x = X[t % 2 * 64];": ({4: 1}, 32, 2, 8),
    "float x = X[t]; x += X[t];": ({4: 2}, 64, 8, 256),
    "char x = ((char*)X)[t];": ({1: 1}, 32, 1, 32),
    "half x = ((half*)X)[t];": ({2: 1}, 32, 2, 64),
    "double x = ((double*)X)[t];": ({8: 1}, 32, 8, 256),
    "float2 x = ((float2*)X)[t];": ({8: 1}, 32, 8, 256),
    "float4 x = ((float4*)X)[t];": ({16: 1}, 32, 16, 512),
    "float x = ((float4*)X)[t].y;": ({4: 1}, 32, 16, 128),
    "float x = X[t * 2] + X[t * 2 + 1];": ({4: 2}, 64, 16, 256),
    # No instruction is wider than 16 bytes, and none has 12.
    "double4 x = ((double4*)X)[t];": ({16: 2}, 64, 64, 1024),
    "float3 x = ((float3*)X)[t];": ({4: 3}, 96, 36, 384),
}


@pytest.mark.parametrize("statement", LOADS)
def test_loads(statement):
    counts = profile_case(LOADS, statement)
    assert counts.buffers["X"].loads == counts.loads == Traffic(*LOADS[statement])
    assert counts.stores == counts.atomics == counts.buffers["Y"].loads == NOTHING


def test_efficiency():
    assert profile_case(LOADS, "float x = X[t + 1];").loads.efficiency == 0.8
    assert NOTHING.efficiency == 1


@pytest.mark.parametrize("skip", [0, 4])
def test_sectors_do_not_depend_on_where_malloc_put_an_array(skip):
    x = aligned(floats(64))[skip:]
    assert profile_case(LOADS, "float x = X[t];", X=x).loads.sectors == 4


# Requests and accesses.
DIVERGENCE = {
    "if (t < 5) s += X[t];": (1, 5),
    "if (t % 2) s += X[t]; else s -= X[t]; s *= X[t];": (3, 64),
    "s = t < 8 ? X[t] : 0; s += X[t];": (2, 40),
    "if (t > 3) return; s += X[t];": (1, 4),
    "for (int i = 0; i < t; ++i) s += X[t]; s += X[t];": (32, 496 + 32),
    # Lanes that load in different rounds do not share a request.
    "for (int i = 0; i < 4; ++i) if (t % 4 == i) s += X[t];": (4, 32),
    "for (int i = 0; i < 4; ++i) { if (t / 8 == i) continue; s += X[t]; }": (4, 96),
    "for (int i = 0; ; ++i) { if (t / 8 == i) break; s += X[t]; } s += X[t];": (4, 48 + 32),
    # Each half of the warp has a row of 3 and a row of 1, and waits for the other's longer one.
    "for (int r = 0; r < 2; ++r) for (int i = 0; i < (r == t / 16 ? 3 : 1); ++i) s += X[t];": (
        6,
        128,
    ),
    # TVM's form of a while loop, whose branches jump straight back to its top.
    "int i = 0; while (1) { if (!(i < 3)) break; s += X[t]; if (t & 1) ++i; else i += 1; }": (
        3,
        96,
    ),
    "int r = 0; while (1) { if (r++ == 2) break; s += X[t];"
    " for (int i = 0; i < t / 16; ++i) s += X[t]; }": (4, 96),
    "for (int i = 0; i <= t / 16; ++i) s += __shfl_xor_sync(0xffff << (t & 16), X[t], 1);": (2, 48),
    "for (int i = 0; i < 2; ++i) { if (t % 2 == i) s += X[t]; __syncthreads(); s += X[t]; }": (
        4,
        96,
    ),
    # The comparison branches inside a function of the headers.
    "s = max(t, 7) + X[t];": (1, 32),
}


@pytest.mark.parametrize("statement", DIVERGENCE)
def test_lanes_part_and_join_as_in_hardware(statement):
    loads = profile_case(DIVERGENCE, statement, "float s = 0;").loads
    assert (loads.requests, loads.accesses) == DIVERGENCE[statement]


CONFLICTS = {
    "S[t] = 1;": 0,
    "S[t * 2] = 1;": 1,
    "S[t * 32] = 1;": 31,
    "S[t * 33] = 1;": 0,
    "S[t < 3 ? t * 32 : t] = 1;": 2,
    "float x = S[0];": 0,
    "float x = S[t % 2 * 32];": 1,
    "((half*)S)[t] = 1;": 0,
    "((half*)S)[t * 64] = 1;": 31,
    "float2 x = ((float2*)S)[t];": 0,
    "float2 x = ((float2*)S)[t * 2];": 2,
    "float4 x = ((float4*)S)[t];": 0,
    "float4 x = ((float4*)S)[t * 8];": 4 * 7,
    "atomicAdd(S + t * 4, 1);": 3,
}


@pytest.mark.parametrize("statement", CONFLICTS)
def test_bank_conflicts(statement):
    fill = SHARED + "for (int i = 0; i < 32; ++i) S[i * 32 + t] = 0; __syncthreads();"
    counts = profile_case(CONFLICTS, statement, fill)
    assert (counts.shared_requests, counts.bank_conflicts) == (32 + 1, CONFLICTS[statement])
    assert counts.loads == counts.stores == counts.atomics == NOTHING


def test_atomics_are_counted_apart_and_the_result_is_written():
    y = np.zeros(24, "float32")
    counts = profile("atomicAdd(Y + t / 16 * 8, 1);", grid=3, block=48, Y=y)
    # In each block, a full warp on two addresses and a half warp on one.
    assert counts.buffers["Y"].atomics == Traffic({4: 6}, 144, 9, 36)
    assert counts.loads == counts.stores == NOTHING
    assert y[::8].tolist() == [48, 48, 48]


def test_work_counts_idle_warps_and_spans_barriers():
    body = f"""{SHARED}
        alignas(4) float L[1];
        L[0] = 0;
        for (int i = 0; i < N[blockIdx.x * 2 + threadIdx.y]; ++i) L[0] += X[t];
        __syncthreads();
        if (blockIdx.x == 0 && threadIdx.y == 1) S[t] = L[0];"""
    trips = np.array([0, 5, 1, 0], "int32")
    work = profile(body, grid=2, block=(32, 2, 1), N=trips, X=floats(32)).work
    # Each trip loads N and X, and the last test loads N: 1, 11 + 1, 3 and 1.
    assert work == Work(warps=4, total=17, busiest=12)
    assert (work.mean, work.imbalance) == (4.25, 12 / 4.25)
    work = profile_case(DIVERGENCE, "if (t < 5) s += X[t];", "float s = 0;", block=128).work
    assert (work, work.imbalance) == (Work(warps=4, total=1, busiest=1), 4)


@pytest.mark.parametrize(("stride", "conflicts"), [(16, 4), (24, 0), (64, 28)])
def test_tensor_cores(stride, conflicts):
    body = """
        __shared__ alignas(32) half S[1024];
        fragment<matrix_a, 16, 16, 16, half, row_major> a;
        fragment<matrix_b, 16, 16, 16, half, row_major> b;
        fragment<accumulator, 16, 16, 16, float> c;
        for (int i = 0; i < 4; ++i) ((uint4*)S)[i * 32 + t] = make_uint4(0, 0, 0, 0);
        __syncwarp();
        load_matrix_sync(a, S, bad);
        load_matrix_sync(b, X, 16);
        fill_fragment(c, 0);
        for (int i = 0; i < 3; ++i) mma_sync(c, a, b, c);
        store_matrix_sync(Y, c, 16, mem_row_major);"""
    counts = profile(body, bad=stride, X=aligned(np.ones(256, "float16")), Y=aligned(floats(256)))
    # A tile is four blocks, each of 8 rows of 8 elements.
    assert counts.loads == Traffic({4: 4}, 128, 32, 512)
    assert counts.stores == Traffic({8: 4}, 128, 32, 1024)
    assert (counts.shared_requests, counts.bank_conflicts) == (4 + 4, conflicts)
    assert (counts.mma_operations, counts.work.total) == (3, 19)


def test_a_fault_is_raised_and_leaves_no_counts_behind():
    with pytest.raises(SimulationError, match="out-of-bounds"):
        profile_case(LOADS, "float x = X[t];", X=floats(31))
    assert profile_case(LOADS, "float x = X[t];").loads == Traffic({4: 1}, 32, 4, 128)


def test_a_warp_whose_trace_would_fill_the_memory_is_refused():
    with pytest.raises(SimulationError, match="too long to profile"):
        profile("while (bad) {}", bad=1)


def profile_copies(dtype, *widths):
    """One launch for each width, which copies X to Y in vectors of so many elements."""

    def copy(lanes):
        return lambda t, X, Y: [vectorized(lanes, t, lambda i: tirx.BufferStore(Y, X[i], [i]))]

    arrays = {name: np.zeros(8 * THREADS, dtype) for name in "XY"}
    regions = [region(name, array) for name, array in arrays.items()]
    simulator = Simulator(generate([dtype] * 2, *map(copy, widths)))
    return simulator.profile([r.address for r in regions], regions)


@pytest.mark.parametrize(
    ("dtype", "lanes", "widths"),
    [("float16", [1, 2, 4, 8], [2, 4, 8, 16]), ("int8", [1, 2, 4, 8], [1, 2, 4, 8])],
)
def test_widths_are_those_of_the_source_that_tvm_emits(dtype, lanes, widths):
    counts = profile_copies(dtype, *lanes)
    for launch, width in zip(counts.launches, widths, strict=True):
        expected = Traffic({width: 1}, 32, width, 32 * width)
        assert launch.buffers["X"].loads == launch.buffers["Y"].stores == expected
    assert counts.loads.widths == dict.fromkeys(widths, 1)


def test_launches_and_their_sum_as_text():
    assert str(profile_copies("float32", 4, 1)) == (
        "run_kernel: grid (1, 1, 1), block (32, 1, 1)\n"
        "  buffer  access  requests  accesses  sectors  efficiency  widths\n"
        "  X       load           1        32       16      100.0%  1 x 16 B\n"
        "  Y       store          1        32       16      100.0%  1 x 16 B\n"
        "  (all)   load           1        32       16      100.0%  1 x 16 B\n"
        "  (all)   store          1        32       16      100.0%  1 x 16 B\n"
        "  shared requests: 0; bank conflicts: 0; mma operations: 0\n"
        "  warps: 1; work of the busiest: 2; mean: 2.0; imbalance: 1.00\n"
        "\n"
        "run_kernel_1: grid (1, 1, 1), block (32, 1, 1)\n"
        "  buffer  access  requests  accesses  sectors  efficiency  widths\n"
        "  X       load           1        32        4      100.0%  1 x 4 B\n"
        "  Y       store          1        32        4      100.0%  1 x 4 B\n"
        "  (all)   load           1        32        4      100.0%  1 x 4 B\n"
        "  (all)   store          1        32        4      100.0%  1 x 4 B\n"
        "  shared requests: 0; bank conflicts: 0; mma operations: 0\n"
        "  warps: 1; work of the busiest: 2; mean: 2.0; imbalance: 1.00\n"
        "\n"
        "2 launches in all\n"
        "  buffer  access  requests  accesses  sectors  efficiency  widths\n"
        "  X       load           2        64       20      100.0%  1 x 4 B, 1 x 16 B\n"
        "  Y       store          2        64       20      100.0%  1 x 4 B, 1 x 16 B\n"
        "  (all)   load           2        64       20      100.0%  1 x 4 B, 1 x 16 B\n"
        "  (all)   store          2        64       20      100.0%  1 x 4 B, 1 x 16 B\n"
        "  shared requests: 0; bank conflicts: 0; mma operations: 0\n"
        "  warps: 2; work of the busiest: 2; mean: 2.0; imbalance: 1.00"
    )


def test_a_run_without_a_launch():
    simulator = Simulator('extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_run() { return 0; }')
    x = floats(1)
    counts = simulator.profile([], [region("X", x)])
    assert (counts.launches, counts.buffers["X"].loads) == ((), NOTHING)
    assert (counts.work.mean, counts.work.imbalance) == (0, 1)
    assert str(counts).startswith("0 launches in all")
