"""What only the interpreter promises. The language itself is tested on every executor."""

import math

import numpy as np
import pytest
from tvm import IRModule

import sparsetir as st
from tests.kernels import CASES, garbage
from tests.kernels.small_matrix import OLD, run
from tests.kernels.snippets import floats, function


def test_takes_a_module(rng):
    case = CASES["spmm_csr"]
    case.check(st.interpret(IRModule.from_expr(case.func)), rng)


def test_refuses_later_stages():
    positions = st.lower_sparse_iter(CASES["spmm_csr"].func)
    with pytest.raises(st.ProgramError, match=r"interpret takes stage I, but .* stage II$"):
        st.interpret(positions)
    with pytest.raises(st.ProgramError, match=r"interpret takes stage I, but .* stage III$"):
        st.interpret(st.lower_sparse_buffer(positions))


def test_names_an_intrinsic_that_it_cannot_run():
    with pytest.raises(st.ProgramError, match=r"cannot run T\.call_extern"):
        run(st.interpret, 'Y[0] = T.call_extern("float32", "rand")')


def test_a_temporary_starts_as_nan():
    body = """
    Fresh = T.alloc_sparse_buffer((I,))
    with T.sp_iter([I], "S") as [i]:
        Y[i] = Fresh[i]
    """
    assert np.isnan(run(st.interpret, body).y).all()


def test_conditions_short_circuit():
    body = """
    for k in range(4):
        if k < 3 and M[k, 0] < 0.0:
            Z[k] = 1.0
        if k > 2 or M[k, 0] > 0.0:
            Z[k] = T.if_then_else(k > 2, 2.0, M[k, 0])
    """
    assert run(st.interpret, body).z == [1, 1, 1, 2]


def test_break_continue_and_steps():
    body = """
    for k in range(-1, 20, 2):
        if k < 0:
            continue
        half: T.let = k // 2
        if half == 2:
            break
        Y[half] = k
    """
    assert run(st.interpret, body).y == [1, 3, OLD]


def test_a_matched_region_is_a_window_on_its_source():
    body = """
    with T.block("window"):
        Part = T.match_buffer(M[1, 1:3], (2,))
        Part[1] = Part[0] + 1.0
    """
    assert run(st.interpret, body).m[1] == [OLD, OLD, OLD + 1, OLD]


def test_intrinsics():
    x = 0.375
    same_name = ["acos", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp"]
    same_name += ["exp2", "floor", "log", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan"]
    expected = {f"T.{name}(x)": getattr(math, name)(x) for name in same_name} | {
        "T.abs(-x)": x,
        "T.rsqrt(x)": x**-0.5,
        "T.sigmoid(x)": 1 / (1 + math.exp(-x)),
        "T.pow(x, 2.0)": x * x,
        "T.exp10(x)": 10**x,
        "T.atan2(x, -x)": 0.75 * math.pi,
        "T.fmod(-x, 0.25)": -0.125,
        "T.round(x + 2.125)": 2,
        "T.trunc(-4 * x)": -1,
        "T.isnan(T.log(-x))": 1,
        "T.isinf(T.exp(1000 * x))": 1,
        'T.reinterpret("int32", x) >> 22': 0xFB,
        'T.popcount(T.cast(-8 * x, "int32"))': 31,
        'T.clz(T.cast(8 * x, "int32"))': 30,
        'T.cast(T.cast(1000 * x, "int32"), "int8")': 375 - 256,
    }
    stores = [f"Y[{k}] = {text}" for k, text in enumerate(expected)]
    head = f"I = T.dense_fixed({len(stores)})\nY = T.match_sparse_buffer(y, (I,))"
    y = garbage(len(stores))
    st.interpret(function("y, x: T.float32", head, *stores))(y, x)
    np.testing.assert_allclose(y, floats(*expected.values()), rtol=1e-6)
