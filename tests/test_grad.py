"""Derived gradients, against finite differences in float64."""

import numpy as np
import pytest
import scipy.sparse
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source
from tests.kernels import CASES, garbage

HEAD = """
@T.prim_func
def kernel(a: T.handle, x: T.handle, y: T.handle, indptr: T.handle, indices: T.handle,
           rows: T.int32, cols: T.int32, nnz: T.int32):
    I = T.dense_fixed(rows)
    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
    C = T.dense_fixed(cols)
    A = T.match_sparse_buffer(a, (I, J), "float64")
    X = T.match_sparse_buffer(x, (C,), "float64")
    Y = T.match_sparse_buffer(y, (I,), "float64")
"""


def kernel(text):
    return from_source(HEAD + "\n".join(f"    {line}" for line in text.strip().splitlines()))


def reduction(body, start="0.0"):
    lines = [
        'with T.sp_iter([I, J], "SR", "rows") as [i, j]:',
        "    with T.init():",
        f"        Y[i] = {start}",
    ]
    return kernel("\n".join(lines + [f"    {line}" for line in body.splitlines()]))


def small_arguments(rng):
    structure = {"indptr": np.int32([0, 3, 3, 5]), "indices": np.int32([0, 2, 2, 1, 3])}
    return {
        "a": rng.random(5) + 0.2,
        "x": rng.random(4) + 0.2,
        "y": garbage(3, "float64"),
        **structure,
    }


def check(func, arguments, outputs, rng, executor=st.interpret):
    """The gradient's product with a random direction is the slope along that direction."""
    floats = [k for k, v in arguments.items() if getattr(v, "dtype", None) == np.float64]
    forward, wrt = st.interpret(func), [name for name in floats if name not in outputs]
    derived = st.grad(func, wrt, outputs)
    assert_structural_equal(from_source(derived.script()), derived)
    seeds = {name: rng.standard_normal(arguments[name].shape) for name in outputs}
    gradients = {name: garbage(arguments[name].shape, "float64") for name in wrt}
    forward(**arguments)
    executor(derived)(**arguments, **{f"d{k}": v for k, v in (seeds | gradients).items()})

    def loss(name, step):
        moved = (
            arguments | {k: arguments[k].copy() for k in outputs} | {name: arguments[name] + step}
        )
        forward(**moved)
        return sum(
            np.where(np.isfinite(moved[k]), moved[k], 0).ravel() @ seeds[k].ravel() for k in outputs
        )

    for name in wrt:
        step = 1e-6 * rng.standard_normal(arguments[name].shape)
        slope = (loss(name, step) - loss(name, -step)) / 2
        assert gradients[name].ravel() @ step.ravel() == pytest.approx(
            slope, rel=1e-5, abs=1e-13
        ), name


def check_case(name, rng, executor=st.interpret):
    func = from_source(CASES[name].func.script().replace("float32", "float64"))
    arguments, expected = CASES[name].make(rng)
    for key, value in arguments.items():
        if getattr(value, "dtype", None) == np.float32:
            arguments[key] = value + 0.01 * rng.standard_normal(value.shape)
    check(func, arguments, list(expected), rng, executor)


@pytest.mark.parametrize("name", [name for name in CASES if name != "csr_to_bsr"])
def test_the_language_kernels(name, rng):
    check_case(name, rng)


def test_a_copy_in_which_a_repeated_column_would_overwrite_is_refused(rng):
    with pytest.raises(st.ProgramError, match="several points may set one element of B"):
        check_case("csr_to_bsr", rng)


@pytest.mark.parametrize("name", ["rgcn_edge_types", "sddmm_softmax_spmm"])
def test_built_gradients(name, rng, executor):
    check_case(name, rng, executor)


def test_an_empty_row(executor):
    matrix = scipy.sparse.csr_array(np.float32([[2, 3], [0, 0]]))
    dw, dx = garbage(2), garbage((2, 1))
    derived = executor(st.grad(CASES["spmm_csr"].func, wrt=["W", "X"], outputs=["Y"]))
    arrays = {"X": np.float32([[5], [7]]), "Y": np.float32([[31], [0]]), "dY": np.ones((2, 1), "f")}
    derived(W=matrix.data, indptr=matrix.indptr, indices=matrix.indices, dW=dw, dX=dx, **arrays)
    assert (dw.tolist(), dx.ravel().tolist()) == ([5, 7], [2, 3])


@pytest.mark.parametrize(
    "body",
    [
        "Y[i] += T.exp(A[i, j]) / T.sqrt(X[j]) - T.log(A[i, j] * X[j]) + T.tanh(X[j] * X[j])",
        "Y[i] += T.sigmoid(A[i, j]) * T.erf(X[j]) + T.pow(A[i, j], X[j]) + T.abs(X[j] - 0.7)",
        "Y[i] += T.sin(A[i, j]) * T.cos(X[j]) + T.rsqrt(X[j]) + T.max(A[i, j], X[j])",
        "Y[i] += T.floor(X[j] * 4) * X[j]",
        "m = A[i, j] - X[j]\nif m > 0:\n    Y[i] += m * m\nelse:\n    Y[i] -= T.min(m, -0.1)",
        "m = A[i, j]\nm += X[j + 1]\nY[i] += m * m",
        "Y[i] = T.max(Y[i], A[i, j] * X[j])",
        "Y[i] = T.min(Y[i], A[i, j] - X[j])",
    ],
)
def test_expressions_and_reducers(body, rng):
    check(reduction(body, start="X[i] * 0.5"), small_arguments(rng), ["y"], rng)


def test_a_result_may_be_replaced_in_place(rng):
    func = kernel("""
with T.sp_iter([I, J], "SR", "rows") as [i, j]:
    with T.init():
        Y[i] = 0.0
    Y[i] += A[i, j] * X[j]
with T.sp_iter([I], "S", "square") as [i]:
    Y[i] = Y[i] * Y[i]
""")
    check(func, small_arguments(rng), ["y"], rng)


def test_tied_maxima_share_the_gradient_however_the_result_was_rounded():
    derived = st.grad(reduction("Y[i] = T.max(Y[i], X[j])", "-1.0"), ["X"], ["Y"])
    dx = garbage(3, "float64")
    matrix = scipy.sparse.csr_array(np.ones((1, 3)))
    arrays = {"X": np.array([4.0, 1, 4]), "Y": np.array([4.0 + 1e-12]), "dY": np.ones(1), "dX": dx}
    st.interpret(derived)(A=matrix, **arrays)
    assert dx.tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("Y[i] = Y[i] * 0.5 + X[j]", "reads Y before that is finished"),
        ("Y[i] *= X[j]", "sums alone"),
        ("Y[i] = X[j]", "several points may set one element"),
        ("Y[i] += T.asinh(X[j])", "derivative of asinh"),
    ],
)
def test_a_refusal_shows_the_statement(body, cause):
    with pytest.raises(st.ProgramError, match=rf"(?s)iteration 'rows'.*{cause}.*\n    Y\[i\] = "):
        st.grad(reduction(body), ["X"], ["Y"])


def test_bad_names():
    func = reduction("Y[i] += X[j]")
    for wrt, outputs, cause in [
        (["Z"], ["Y"], "'Z'"),
        (["Y"], ["Y"], "writes Y"),
        (["X"], ["A"], "never"),
    ]:
        with pytest.raises(st.ProgramError, match=cause):
            st.grad(func, wrt, outputs)
