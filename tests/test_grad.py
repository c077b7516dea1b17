"""Derived gradients, against finite differences in float64."""

import numpy as np
import pytest
import scipy.sparse
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir._tvm import rewrite
from sparsetir.ir.program import decode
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
        ("t = Y[i]\nY[i] += X[j]\nY[i] = t + X[j]", "reads Y before that is finished"),
        ("Y[i] *= X[j]", "sums alone"),
        ("Y[i] = X[j]", "several points may set one element"),
        ("Y[i] += T.nextafter(X[j], A[i, j])", "derivative of nextafter"),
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


VECTORS = """
@T.prim_func
def kernel(a: T.handle, b: T.handle, ids: T.handle, y: T.handle, n: T.int32):
    I = T.dense_fixed(n)
    A = T.match_sparse_buffer(a, (I,), "float64")
    B = T.match_sparse_buffer(b, (I,), "float64")
    Ids = T.match_sparse_buffer(ids, (I,), "int32")
    Y = T.match_sparse_buffer(y, (I,), "float64")
    Tmp = T.alloc_sparse_buffer((I,), "float64")
"""


def over_vectors(*bodies, head=""):
    """One iteration for each body."""
    lines = head.splitlines()
    for k, body in enumerate(bodies):
        lines += [f'with T.sp_iter([I], "S", "it{k}") as [i]:']
        lines += [f"    {line}" for line in body.splitlines()]
    return from_source(VECTORS + "\n".join(f"    {line}" for line in lines))


def gradient_of_sum(func, a, b=None, ids=None, executor=st.interpret):
    """With respect to A."""
    a, y, da = np.float64(a), np.zeros(len(a)), garbage(len(a), "float64")
    arrays = {"A": a, "B": np.float64(b or a).copy(), "Ids": np.int32(ids or range(len(a))), "Y": y}
    st.interpret(func)(**arrays)
    executor(st.grad(func, ["A"], ["Y"]))(**arrays, dY=np.ones(len(a)), dA=da)
    return da.tolist()


@pytest.mark.parametrize(
    "bodies",
    [
        ["Y[Ids[i]] += T.log(B[i] * A[0])"],
        ["Tmp[i] = T.log(B[i] * A[0])", "Y[Ids[i]] += Tmp[i]"],
        ["t = T.log(B[i] * A[0])\nif Ids[i] >= 0:\n    Y[i] = t"],
        ["t = T.log(B[i] * A[0])\nY[i] = T.Select(Ids[i] >= 0, t, T.float64(0))"],
        ["t = T.log(B[i] * A[0])\nY[i] = T.max(t, -5.0)"],
        ["Y[i] = -5.0", "Y[0] = T.max(Y[0], T.log(B[i] * A[0]))"],
    ],
)
def test_an_unused_value_has_no_gradient_even_at_a_pole(bodies, executor):
    assert gradient_of_sum(over_vectors(*bodies), [2, 1], [1, 0], [0, -1], executor) == [0.5, 0]


def test_a_used_value_keeps_its_nan():
    func = over_vectors("Y[Ids[i]] += T.log(B[i] * A[0])")
    assert np.isnan(gradient_of_sum(func, [2, 1], [1, 0])[0])
    assert np.isnan(gradient_of_sum(over_vectors("Y[i] = T.max(A[i] * A[i], 1.0)"), [np.nan])[0])


def test_a_store_to_an_entry_that_is_not_stored_has_no_gradient(executor):
    func = kernel("""
with T.sp_iter([I, C], "SS", "all") as [i, c]:
    A[i, c] += T.sqrt(X[c] * Y[i])
""")
    matrix, dy = scipy.sparse.csr_array(np.array([[1.0, 0]])), garbage(1, "float64")
    structure = {"a": matrix.data, "indptr": matrix.indptr, "indices": matrix.indices}
    backward = executor(st.grad(func, ["Y"], ["A"]))
    backward(**structure, X=np.array([4.0, 0]), Y=np.ones(1), dA=np.ones(1), dY=dy)
    assert dy.tolist() == [1]


@pytest.mark.parametrize(
    "bodies",
    [
        ["Y[i] = T.max(A[i], 0.0)"],
        ["t = A[i]\nt = T.max(t, 0.0)\nY[i] = t"],
        ["low = T.float64(1)\nlow -= 1.0\nY[i] = T.max(low, A[i])"],
        ["Y[i] = A[i]\nY[i] = T.max(Y[i], 0.0)"],
        ["Y[i] = 0.0\nY[i] = T.max(Y[i], A[i])"],
        ["Y[i] = A[i]", "t = Y[i]\nY[i] = T.max(t, 0.0)"],
        ["t = T.float64(0)\nfor k in range(2):\n    t = T.max(t, A[i])\nY[i] = t"],
    ],
)
def test_relu_has_no_gradient_at_zero_however_it_is_written(bodies):
    assert gradient_of_sum(over_vectors(*bodies), [-1, 0, 1]) == [0, 0, 1]


@pytest.mark.parametrize(
    "body", ["Y[i] = T.max(A[i], B[i])", "Y[i] = B[i]\nY[i] = T.max(Y[i], A[i])"]
)
def test_a_tie_is_shared_with_a_buffer_that_gets_no_gradient(body):
    assert gradient_of_sum(over_vectors(body), [3]) == [0.5]


@pytest.mark.parametrize(
    "step",
    [
        "t = t + T.tanh(t)",
        "t = t * t + A[i + {k}]",
        "if t > B[i]:\n    t = T.sin(t) * t",
        "t = T.max(t * B[i], t)\nY[i] += t",
    ],
)
def test_the_derived_function_grows_linearly(step):
    def size(count):
        steps = [step.format(k=k) for k in range(count)]
        func = over_vectors("\n".join(["t = A[i]", *steps, "Y[i] += t"]))
        return sum(1 for _ in rewrite.walk(decode(st.grad(func, ["A"], ["Y"])).body))

    assert size(32) < 2.3 * size(16)


def test_a_long_chain_of_locals(executor):
    func = over_vectors("\n".join(["t = A[i]", *["t = t + T.sin(t) / 64.0"] * 40, "Y[i] = t"]))
    value, slope = 0.3, 1
    for _ in range(40):
        value, slope = value + np.sin(value) / 64, slope * (1 + np.cos(value) / 64)
    assert gradient_of_sum(func, [0.3], executor=executor) == pytest.approx([slope], rel=1e-13)


def test_constants_are_exact_in_float64(executor):
    func = over_vectors("Y[i] = T.exp2(A[i]) + T.erf(A[i]) + T.log10(A[i] + 1.0)")
    exact = np.log(2) + 2 / np.sqrt(np.pi) + 1 / np.log(10)
    assert gradient_of_sum(func, [0], executor=executor) == pytest.approx([exact], rel=1e-15)


def test_a_row_wise_gradient_stays_apart_from_a_scattered_one():
    derived = st.grad(reduction("t = T.tanh(A[i, j] * X[j])\nY[i] += t * t"), ["A", "X"], ["Y"])
    walks = {x.name: rewrite.written_buffers(x.body) for x in decode(derived).iterations()}
    assert {str(buffer.name) for buffer in walks["rows_dA"]} == {"dA"}


def test_stores_that_cannot_meet_are_not_overwrites():
    pairs = over_vectors("Y[2 * i] = A[i] * 2.0\nY[2 * i + 1] = A[i] * A[i]")
    assert gradient_of_sum(pairs, [5, 7, 9]) == [12, 2, 0]
    moved = over_vectors("Y[Ids[i]] = A[i] * A[i]", head='T.func_attr({"distinct": ["Ids"]})')
    assert gradient_of_sum(moved, [5, 7, 9], ids=[2, -1, 0]) == [10, 0, 18]


@pytest.mark.parametrize(
    "body", ["Y[Ids[i]] = A[i]", "Y[0] = 0.0\nY[i] = A[i]", "Y[i] = A[i]\nY[i + 1] = A[i]"]
)
def test_stores_that_may_meet_are_refused(body):
    with pytest.raises(st.ProgramError, match=r"several points|overwrites"):
        st.grad(over_vectors(body), ["A"], ["Y"])


def test_a_branch_still_guards_what_it_guarded(executor):
    func = from_source("""
@T.prim_func
def kernel(A: T.Buffer((3,), "float64"), Y: T.Buffer((3,), "float64")):
    T.func_attr({"sparse_tir_level": 2})
    for i in range(3):
        t = A[i]
        if i > 0:
            t = t * A[i - 1]
        if i > 1:
            t = t * A[2 // (i - 1)]
        Y[i] = t * t
""")
    a, da = np.array([1.0, 2, 3]), garbage(3, "float64")
    executor(st.grad(func, ["A"], ["Y"]))(A=a, Y=np.zeros(3), dY=np.ones(3), dA=da)
    assert da.tolist() == [2 + 8, 4 + 324, 432]


def test_local_arrays_and_loops_around_iterations(rng):
    func = kernel("""
with T.sp_iter([I], "S", "zero") as [i]:
    Y[i] = 0.0
for k in range(2):
    with T.sp_iter([I, J], "SR", "rows") as [i, j]:
        pair = T.alloc_buffer((2,), "float64", scope="local")
        pair[0] = A[i, j] * X[k]
        pair[1] = T.sin(X[j])
        Y[i] += pair[0] * pair[1 - k]
""")
    check(func, small_arguments(rng), ["y"], rng)


def test_an_update_may_have_many_terms_and_pass_through_a_local():
    func = over_vectors("\n".join(["t = Y[0]", *["t = t + A[i] - B[i] * A[i]"] * 40, "Y[0] = t"]))
    assert gradient_of_sum(func, [1, 1], [3, 0]) == [-80, 40]


def test_a_sum_may_have_wider_terms():
    func = over_vectors(
        't = T.float32(0)\nfor k in range(3):\n    t += A[i] * A[k]\nY[i] = T.cast(t, "float64")'
    )
    assert gradient_of_sum(func, [1, 2, 3]) == [12, 12, 12]


def test_a_while_loop_is_refused_by_its_line():
    with pytest.raises(st.ProgramError, match=r"a while loop:\n    while k"):
        st.grad(over_vectors("k = 0\nwhile k < 2:\n    k += 1\nY[i] = A[i]"), ["A"], ["Y"])
