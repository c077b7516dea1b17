"""Users' kernels, decomposed with the format objects."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir import formats
from tests.formats.subjects import (
    EXACT,
    FORMATS,
    SDDMM,
    SPMM,
    TILED,
    kernel_of,
    matrix,
    multiplied,
    numbers,
    product_of,
    rows_of,
)
from tests.kernels import CASES, garbage


def on(names, **compiled):
    """Every format on the interpreter, and the chosen ones on ``cpu`` and ``sim``."""
    targets = {"cpu": "cpu", "sim": "cuda-sim"}
    pairs = [(name, "interpret") for name in names]
    pairs += [(name, targets[key]) for key, chosen in compiled.items() for name in chosen.split()]
    return pytest.mark.parametrize(("name", "target"), pairs)


def built(func, target):
    return st.interpret(func) if target == "interpret" else st.build(func, target)


def bound(stored, func, buffer="A", target="interpret"):
    return stored.bind(built(stored.decompose(func, buffer), target), buffer)


@on(["ell", "dbsr"], cpu="srbcrs")
def test_copies_take_new_values_at_each_call(name, target, rng):
    A, x, y = matrix(rng), numbers(rng, 7, 3), garbage((11, 3))
    stored = FORMATS[name](A)
    kernel = built(st.format_decompose(SPMM, stored.rules(SPMM, "A")), target)
    kernel = stored.bind(kernel, "A", values=False)
    for scale in (1, 2):
        kernel(A=A.data * scale, X=x, Y=y)
        assert_array_equal(y, A @ x * scale)


@on(FORMATS, cpu="hyb")
def test_transposed_product(name, target, rng):
    A, x, y = matrix(rng), numbers(rng, 11, 3), garbage((7, 3))
    bound(FORMATS[name](A), CASES["spmm_transposed"].func, "W", target)(X=x, Y=y)
    assert_array_equal(y, A.T @ x)


@on(FORMATS, cpu="srbcrs", sim="hyb")
def test_sddmm_writes_every_entry(name, target, rng):
    A, x, y = matrix(rng), numbers(rng, 11, 3), numbers(rng, 7, 3)
    out = garbage(A.nnz)
    bound(FORMATS[name](A), SDDMM, "A", target)(A=out, X=x, Y=y)
    assert_array_equal(out, (x @ y.T)[rows_of(A), A.indices])


GATED = product_of("Y[i, f] += A[i, j] * B[i, j] * X[j, f]", B="IJ")
WEIGHTED = kernel_of(
    """
with T.sp_iter([I, J, F], "SSR", "sddmm") as [i, j, f]:
    B[i, j] += A[i, j] * X[i, f] * Y[j, f]
""",
    A="IJ",
    B="IJ",
    X="IF",
    Y="CF",
)


@on(["coo", "hyb", "dbsr"])
def test_second_per_entry_buffer(name, target, rng):
    A = matrix(rng, repeats=name in EXACT)
    stored, gated = FORMATS[name](A), A.copy()
    b, x, y = numbers(rng, A.nnz), numbers(rng, 11, 3), numbers(rng, 7, 3)
    gated.data *= b
    kernel = built(stored.decompose(GATED, "A"), target)
    assert_array_equal(multiplied(kernel, stored, y, B=b), gated @ y)
    expected = b + A.data * (x @ y.T)[rows_of(A), A.indices]
    bound(stored, WEIGHTED, "A", target)(B=b, X=x, Y=y)
    assert_array_equal(b, expected)


@pytest.mark.parametrize("func", [GATED, WEIGHTED], ids=["gated", "weighted"])
def test_tiles_refuse_repeats_that_a_sum_cannot_stand_for(func, rng):
    with pytest.raises(st.InputError, match="the matrix repeats an entry"):
        bound(FORMATS["bsr"](matrix(rng)), func)


def softmax(A, scores):
    weights = np.exp(scores.astype("float64"))
    return weights / np.bincount(rows_of(A), weights)[rows_of(A)]


@on(["dcsr", "hyb"], cpu="ell")
def test_row_softmax_in_nested_iterations(name, target, rng):
    A = matrix(rng)
    out = garbage(A.nnz)
    bound(FORMATS[name](A), CASES["row_softmax"].func, "A", target)(Out=out)
    assert_allclose(out, softmax(A, A.data), rtol=1e-5)


ATTENTION = kernel_of(
    """
Peak = T.alloc_sparse_buffer([I])
Total = T.alloc_sparse_buffer([I])
with T.sp_iter([I, J, F], "SSR", "score") as [i, j, f]:
    with T.init():
        A[i, j] = 0.0
    A[i, j] += Q[i, f] * X[j, f]
with T.sp_iter([I, J], "SR", "total") as [i, j]:
    with T.init():
        Total[i] = 0.0
    Total[i] += A[i, j] * 2.0
with T.sp_iter([I, J, F], "SRS", "mix") as [i, j, f]:
    with T.init():
        Y[i, f] = 0.0
    Y[i, f] += A[i, j] / Total[i] * X[j, f]
""",
    A="IJ",
    Q="IF",
    X="CF",
    Y="IF",
)


@on(["ell", "bsr", "srbcrs"])
def test_dividing_by_an_empty_rows_total(name, target, rng):
    A, q, x = matrix(rng), abs(numbers(rng, 11, 3)), abs(numbers(rng, 7, 3))
    y = garbage((11, 3))
    bound(FORMATS[name](A), ATTENTION, "A", target)(A=garbage(A.nnz), Q=q, X=x, Y=y)
    scores = (q @ x.T)[rows_of(A), A.indices]
    A.data = scores / np.bincount(rows_of(A), 2 * scores)[rows_of(A)]
    assert_allclose(y, A @ x, rtol=1e-5)


@on(["coo", "hyb"])
def test_attention_through_a_temporary(name, target, rng):
    A, q, k, v = matrix(rng), numbers(rng, 11, 3), numbers(rng, 7, 3), numbers(rng, 7, 3)
    out = garbage((11, 3))
    kernel = bound(FORMATS[name](A), CASES["sddmm_softmax_spmm"].func, "Score", target)
    structure = {"indptr": A.indptr, "indices": A.indices, "cols": 7}
    kernel(Q=q, K=k, V=v, Out=out, scale=0.5, **structure)
    A.data = softmax(A, (q @ k.T)[rows_of(A), A.indices] * 0.5)
    assert_allclose(out, A @ v, rtol=1e-4, atol=1e-6)


@on(["csf", "ell3d"], cpu="ell3d")
def test_rgcn(name, target, rng):
    layers = [matrix(rng, shape=(11, 11)).tocoo().T for _ in range(3)]
    layers.insert(1, scipy.sparse.csr_array((11, 11), dtype="float32"))
    w, x, y = numbers(rng, 4, 2, 3), numbers(rng, 11, 3), garbage((11, 2))
    bound(FORMATS[name](layers), CASES["rgcn_csf"].func, "A", target)(W=w, X=x, Y=y)
    assert_array_equal(y, sum(A @ x @ w[r].T for r, A in enumerate(layers)))


@on(["hyb", "dbsr"], cpu="srbcrs")
def test_values_with_heads(name, target, rng):
    A = matrix(rng)
    func = kernel_of(
        """
with T.sp_iter([I, J, F], "SRS", "spmm") as [i, j, f]:
    with T.init():
        Y[i, f] = 0.0
    Y[i, f] += A[i, j, f] * X[j, f]
""",
        A="IJF",
        X="CF",
        Y="IF",
    )
    a, x, y = numbers(rng, A.nnz, 2), numbers(rng, 7, 2), garbage((11, 2))
    bound(FORMATS[name](A), func, "A", target)(A=a, X=x, Y=y)
    expected = np.zeros((11, 2))
    np.add.at(expected, rows_of(A), a * x[A.indices])
    assert_array_equal(y, expected)


BODIES = {
    "outer init": """
with T.sp_iter([I, F], "SS", "outer") as [i, f]:
    with T.init():
        Y[i, f] = 1.0
    with T.sp_iter([J], "R", "inner") as [j]:
        Y[i, f] += A[i, j] * X[j, f]
""",
    "statements around": """
with T.sp_iter([I, F], "SS", "outer") as [i, f]:
    Y[i, f] = 1.0
    with T.sp_iter([J], "R", "inner") as [j]:
        Y[i, f] -= A[i, j] * X[j, f]
    Y[i, f] *= 2.0
""",
    "init of two kinds": """
S = T.alloc_sparse_buffer([I, J])
with T.sp_iter([I, J, F], "SSS", "both") as [i, j, f]:
    with T.init():
        S[i, j] = 1.0
        Y[i, f] = 0.0
    S[i, j] += X[j, f]
    Y[i, f] += A[i, j]
with T.sp_iter([I, J, F], "SRS", "use") as [i, j, f]:
    Y[i, f] += S[i, j]
""",
    "in a loop": """
for step in range(2):
    with T.sp_iter([F, I, J], "SSR", "spmm") as [f, i, j]:
        Y[i, f] += A[i, j] * X[j, f]
""",
    "mirrored lookup": """
with T.sp_iter([I, J, F], "SRS", "spmm") as [i, j, f]:
    Y[i, f] += A[i, j] * A[j, i] * X[j, f]
""",
    "dense walk": """
with T.sp_iter([I, C, F], "SRS", "spmm") as [i, j, f]:
    Y[i, f] += A[i, j] * X[j, f]
""",
}


@pytest.mark.parametrize("name", ["ell", "srbcrs"])
@pytest.mark.parametrize("body", BODIES)
def test_decomposing_keeps_the_meaning(name, body, rng):
    func = kernel_of(BODIES[body], A="IJ", X="CF", Y="IF")
    A, x, expected = matrix(rng, repeats=False), numbers(rng, 7, 2), garbage((11, 2))
    st.interpret(func)(A=A, X=x, Y=expected)
    stored = FORMATS[name](A)
    kernel = st.interpret(stored.decompose(func, "A"))
    assert_array_equal(multiplied(kernel, stored, x), expected)


@pytest.mark.parametrize(
    ("name", "func", "buffer"),
    [
        ("hyb", SPMM, "A"),
        ("srbcrs", SDDMM, "A"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_round_trip_at_each_stage(name, func, buffer, rng):
    first = st.format_decompose(func, FORMATS[name](matrix(rng)).rules(func, buffer))
    second = st.lower_sparse_iter(first)
    for stage in (first, second, st.lower_sparse_buffer(second)):
        assert_structural_equal(st.script.from_source(stage.script()), stage)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ("Y[i, f] = T.max(Y[i, f], A[i, j] * X[j, f])", "would enter the max"),
        ("Y[i, f] = T.min(Y[i, f], A[i, j] * X[j, f])", "would enter the min"),
        ("Y[i, f] *= A[i, j]", "would enter the product"),
        ("Y[i, f] += T.exp(A[i, j])", "would add to Y"),
        ("Y[i, f] += A[i, j] + X[j, f]", "would add to Y"),
        ("Y[i, f] += X[j, f] / A[i, j]", "would add to Y"),
    ],
)
def test_tiles_refuse_what_a_gap_would_change(update, reason, rng):
    func = product_of(update)
    with pytest.raises(st.ProgramError, match=f"'spmm' cannot be decomposed.*{reason}"):
        TILED["srbcrs"](matrix(rng)).decompose(func, "A")


REFUSED = {
    "the order of its uses of Y matters": """
with T.sp_iter([I, J, F], "SRS", "it") as [i, j, f]:
    Y[i, f] = Y[i, f] * 0.5 + A[i, j]
""",
    "the order of its uses of X matters": """
with T.sp_iter([I], "S", "it") as [i]:
    with T.sp_iter([J, F], "SS", "inner") as [j, f]:
        with T.init():
            X[j, f] = 0.0
        X[j, f] += A[i, j]
""",
    "it keeps a local value": """
with T.sp_iter([I], "S", "it") as [i]:
    scale = Y[i, 0]
    with T.sp_iter([J], "S", "inner") as [j]:
        A[i, j] *= scale
""",
    "its axes must be walked by one iteration": """
with T.sp_iter([I], "S", "it") as [i]:
    if i > 0:
        with T.sp_iter([J], "R", "inner") as [j]:
            Y[i, 0] += A[i, j]
""",
    "it writes A, and uses it away from the current entry": """
with T.sp_iter([I, J, F], "SSR", "it") as [i, j, f]:
    A[j, i] += X[j, f]
""",
    "a gap in a tile is a real zero, which would be stored to D": """
D = T.alloc_sparse_buffer([I, C])
with T.sp_iter([I, J], "SS", "it") as [i, j]:
    D[i, j] = A[i, j]
""",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refused_iterations(reason, rng):
    func = kernel_of(REFUSED[reason], A="IJ", X="CF", Y="IF")
    with pytest.raises(st.ProgramError, match=f"rule 'bsr': 'it' cannot be decomposed: {reason}"):
        TILED["bsr"](matrix(rng)).decompose(func, "A")


def test_a_format_names_the_buffer_that_it_cannot_replace(rng):
    stored = formats.COO.from_matrix(matrix(rng))
    with pytest.raises(st.ProgramError, match="no sparse buffer W; it has A, X, Y"):
        stored.decompose(SPMM, "W")
    with pytest.raises(st.ProgramError, match="replaces CSR, but the axes of X"):
        stored.decompose(SPMM, "X")
    with pytest.raises(st.ProgramError, match="replaces CSF"):
        formats.CSF.from_matrix([matrix(rng)]).decompose(SPMM, "A")


def test_binding_to_another_formats_kernel(rng):
    A = matrix(rng)
    kernel = st.interpret(formats.DBSR.from_matrix(A, (4, 2)).decompose(SPMM, "A"))
    with pytest.raises(st.InputError, match="not decomposed by the rule 'coo'"):
        formats.COO.from_matrix(A).bind(kernel, "A")
    with pytest.raises(st.InputError, match="4 as the length of II_dbsr, but this matrix has 2"):
        formats.DBSR.from_matrix(A, (2, 4)).bind(kernel, "A")
    square = formats.CSF.from_matrix([A])
    with pytest.raises(st.InputError, match=r"axis Src has length 11.*\(1, 11, 7\)"):
        bound(square, CASES["rgcn_csf"].func)


@pytest.mark.parametrize("name", ["ell", "bsr"])
def test_entries_out_of_row_order(name, rng):
    A, x = matrix(rng, repeats=False).tocsc(), numbers(rng, 7, 2)
    stored = FORMATS[name](A)
    kernel = st.interpret(st.format_decompose(SPMM, stored.rules(SPMM, "A")))
    assert_array_equal(multiplied(kernel, stored, x), A @ x)
    for func, argument in [(SDDMM, "A"), (GATED, "B")]:
        with pytest.raises(st.InputError, match=f"the order of {argument} would be ambiguous"):
            bound(stored, func)
