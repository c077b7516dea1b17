import mmap

import numpy as np
import pytest

from tests.sim.harness import fault_of, floats, read_only

ARRAYS = {
    "global": ("", "G"),
    "shared": ("__shared__ alignas(16) float S[8];", "S"),
    "dynamic": ("extern __shared__ __align__(16) float D[];", "D"),
    "local": ("alignas(16) float L[8];", "L"),
}


# For one thread, on A, an unset array of 8 floats.
FAULTS = {
    "A[7 + bad] = 1;": "out-of-bounds write of A[8]",
    "A[0] = 1; Y[0] = A[-bad];": "out-of-bounds read of A[-1]",
    "*(float4*)(A + 4 - 2 * bad) = make_float4(1, 2, 3, 4);": "misaligned write of A[2]: 16 bytes",
    "A[2] = 1; Y[0] = A[2 + bad];": "uninitialised read of A[3]",
    "for (int i = bad; i < 4; ++i) A[3 - i] = i; *(float4*)Y = *(float4*)A;": (
        "uninitialised read of A[3]"
    ),
}


def fault_among(statements, chosen, prefix, **options):
    """Like ``fault_of``, with one compilation for all the statements."""
    cases = "".join(f"if (C[0] == {i}) {{ {text} }}" for i, text in enumerate(statements))
    case = np.array([list(statements).index(chosen)], "int32")
    return fault_of(prefix + cases, block=1, C=case, **options)


@pytest.mark.parametrize("statement", FAULTS)
@pytest.mark.parametrize("space", ARRAYS)
def test_a_fault_in_every_space(space, statement):
    declaration, name = ARRAYS[space]
    prefix = f"\n{declaration}\nfloat* A = {name};"
    report = fault_among(
        FAULTS, statement, prefix, dynamic=32, unset=["G"], G=floats(8), Y=floats(4)
    )
    array = f"{space.replace('dynamic', 'shared')} {name}["
    assert FAULTS[statement].replace("A[", array) in report


def test_a_report_names_buffer_kernel_block_and_thread():
    body = "int i = (blockIdx.x * 4 + threadIdx.y) * 8 + t; if (bad || i < 50) Y[i] = 1;"
    assert fault_of(body, grid=2, block=(8, 4, 1), Y=floats(50)) == (
        "out-of-bounds write of global Y[50]: Y has 50 elements\n"
        "  in kernel kernel, block (1, 0, 0), thread (2, 2, 0)"
    )


def test_an_overrun_into_the_next_region_is_out_of_bounds():
    both = floats(64)
    report = fault_of("X[t + bad] = 1;", X=both[:32], Y=both[32:])
    assert "out-of-bounds write of global X[32]" in report


def test_a_vector_that_straddles_the_end():
    report = fault_of("float4 v = *(float4*)(X + 4 * bad);", X=floats(6))
    assert "out-of-bounds read of global X[4] (16 bytes)" in report


def test_an_empty_region():
    assert "X has 0 elements" in fault_of("if (bad) Y[t] = X[0];", X=floats(0), Y=floats(32))


@pytest.mark.parametrize("index", [2**31 - 1, -(2**31), 2**40])
def test_a_wild_index(index):
    report = fault_of(f"Y[bad ? {index}L : t] = 1;", X=floats(32), Y=floats(32))
    assert f"out-of-bounds write of global Y[{index}]" in report


# g++ leaves some loads without a hook, such as that of a struct which is passed to a function.
LOADS = [
    "__float_as_int(*p)",
    "__ldg(p)",
    "*(const float*)p",
    "*(volatile float*)p",
    "max(*p, 0.f)",
    "expf(*p)",
    "__shfl_sync(1, *p, 0)",
    "__half2float(*(half*)p)",
    "__half_as_ushort(*(half*)p)",
    "__shfl_sync(1, *(nv_bfloat16*)p, 0)",
    "make_half2(*(half*)p, 0)",
    "__shfl_sync(1, *(half2*)p, 0)",
    "((float2*)p)->x",
]


@pytest.mark.parametrize("load", LOADS)
def test_every_form_of_load_is_checked(load):
    statements = [f"auto x = {text};" for text in LOADS]
    report = fault_among(statements, f"auto x = {load};", "float* p = X + 2 * bad;", X=floats(2))
    assert report.startswith("out-of-bounds read of global X[2]")


def test_a_null_pointer():
    assert "address 0x0," in fault_of("(bad ? nullptr : Y)[t] = 1;", Y=floats(32))


def test_a_local_array_without_an_alignment():
    report = fault_of("float L[4]; L[3 + bad] = 1; Y[t] = L[3];", Y=floats(32))
    assert "out-of-bounds index of an array at line 3" in report


def test_a_vector_needs_the_region_itself_aligned():
    report = fault_of("float2 v = *(float2*)(X + 1 - bad);", X=floats(8)[1:])
    assert "misaligned read of global X[0]" in report


@pytest.mark.parametrize("access", ["*(int*)p = 1", "atomicAdd((int*)p, 1)"])
def test_misaligned_scalar(access):
    body = f"auto p = Y + (bad ? 2 : 4); {access};"
    assert fault_of(body, block=1, Y=np.zeros(8, "uint8")).startswith("misaligned")


@pytest.mark.parametrize("write", ["*p = 1", "atomicAdd(p, 1)"])
def test_read_only(write):
    body = f"float* p = (bad ? X : Y) + t; {write};"
    report = fault_of(body, X=read_only(floats(32)), Y=floats(32))
    assert "of global X[0], which is read-only" in report


def test_an_atomic_sum_needs_an_initial_value():
    y = floats(32)
    report = fault_of("if (!bad) Y[t] = 0; atomicAdd(Y + t, 2);", unset=["Y"], Y=y)
    assert "uninitialised read of global Y[0]" in report
    assert (y == 2).all()


@pytest.mark.parametrize("declaration", ["__shared__ float A[32];", "alignas(4) float A[32];"])
def test_an_array_keeps_nothing_from_the_block_before(declaration):
    body = f"\n{declaration}\nif (!bad || blockIdx.x == 0) A[t] = 1; float x = A[t];"
    report = fault_of(body, grid=2)
    assert "uninitialised read" in report
    assert "block (1, 0, 0), thread (0, 0, 0)" in report


def test_a_fault_leaves_the_regions_as_they_were():
    y = floats(32)
    fault_of("Y[t] += 1; __syncthreads(); if (bad) Y[32] = 0;", Y=y)
    assert (y == floats(32) + 1).all()


def test_a_region_of_more_than_two_billion_elements():
    count = 2**31 + 64
    x = np.frombuffer(mmap.mmap(-1, count), "uint8")
    x[:32] = range(32)
    report = fault_of("X[(1L << 31) + 32 + t + bad] = X[t] + 1;", X=x)
    assert f"out-of-bounds write of global X[{count}]" in report
    assert x[-32:].tolist() == list(range(1, 33))
