"""What numbers do at their edges, on every executor."""

import textwrap

import ml_dtypes
import numpy as np
import pytest

import sparsetir as st
from sparsetir.ir.limits import MOST_DEPTH, MOST_NESTING
from tests.kernels.snippets import function, ints

NAN, INF = float("nan"), float("inf")
LEAST, GREATEST = -(2**31), 2**31 - 1


def over_vectors(body, inputs, outputs):
    """``body`` for each ``i``. The two maps give each buffer's type."""
    buffers = inputs | outputs
    return function(
        ", ".join([*map(str.lower, buffers), "n: T.int32"]),
        "I = T.dense_fixed(n)",
        *(f'{x} = T.match_sparse_buffer({x.lower()}, (I,), "{t}")' for x, t in buffers.items()),
        'with T.sp_iter([I], "S", "each") as [i]:\n' + textwrap.indent(body, "    "),
    )


def results(executor, dtype, expressions, result=None, **inputs):
    """Each expression, at each element. Enough copies are run for the loops to be vectorised."""
    arrays = {
        x: np.array(list(v) * 20, getattr(ml_dtypes, dtype, dtype)) for x, v in inputs.items()
    }
    count = len(next(iter(arrays.values())))
    outputs = {f"Y{k}": result or dtype for k in range(len(expressions))}
    body = "\n".join(f"{name}[i] = {x}" for name, x in zip(outputs, expressions, strict=True))
    found = {x: np.ones(count, getattr(ml_dtypes, t, t)) for x, t in outputs.items()}
    executor(over_vectors(body, dict.fromkeys(arrays, dtype), outputs))(**arrays, **found)
    table = np.array([array.tolist() for array in found.values()], object).reshape(
        len(found), 20, -1
    )
    np.testing.assert_equal(table[:, 1:].tolist(), table[:, :-1].tolist())
    return dict(zip(expressions, table[:, 0].tolist(), strict=True))


def check(executor, dtype, expected, result=None, **inputs):
    np.testing.assert_equal(results(executor, dtype, list(expected), result, **inputs), expected)


def test_division_at_its_edges(executor):
    expected = {
        "A[i] // B[i]": [0, LEAST, -4, -4, 0],
        "A[i] % B[i]": [0, 0, 1, -1, 5],
        "T.truncdiv(A[i], B[i])": [0, LEAST, -3, -3, 0],
        "T.truncmod(A[i], B[i])": [0, 0, -1, 1, 5],
        "T.Select(B[i] != 0, A[i] // B[i], 9)": [9, LEAST, -4, -4, 0],
        "(A[i] - 1) % 2147483647": [6, 0, GREATEST - 8, 6, 4],
        "A[i] // 0": [0] * 5,
    }
    check(executor, "int32", expected, A=[7, LEAST, -7, 7, 5], B=[0, -1, 2, -2, GREATEST])


def test_integers_wrap_before_they_are_divided_or_compared(executor):
    expected = {
        "A[i] * 4 // 2": [0, -2, 10],
        "A[i] + 1 > A[i]": [1, 0, 1],
        'T.cast(T.cast(A[i], "int8"), "int32") // 3': [0, -1, 1],
        "A[i] << A[i]": [0, 0, 160],
        "-A[i] >> A[i]": [-1, -1, -1],
    }
    check(executor, "int32", expected, A=[2**30, GREATEST, 5])
    check(executor, "uint32", {"A[i] * 4 // 2": [0, 10], "-A[i] > 0": [1, 1]}, A=[2**30, 5])
    check(executor, "int8", {"A[i] * A[i] < 0": [1, 0]}, A=[12, 11])
    check(executor, "int64", {"A[i] * A[i] // 3": [0, 3]}, A=[2**32, 3])


def test_a_subscript_wraps_and_is_then_guarded(executor):
    a, b = np.arange(10, 40, dtype="int32"), np.resize(ints(GREATEST, LEAST, 65536, 2), 30)
    i = np.arange(30, dtype="int32")
    subscripts = {
        "B[i] + 1": b + 1,
        "B[i] * B[i]": b * b,
        "T.abs(B[i])": np.abs(b),
        "B[i] + B[i] + i": b + b + i,
        "twice * 2": b * 4,
        "(i * 1103515245 + 12345) % n": (i * 1103515245 + 12345) % 30,
        "i * 1073741824": i * 2**30,
    }
    outputs = {f"Y{k}": np.ones(30, "int32") for k in range(len(subscripts))}
    lines = ["twice = B[i] * 2", *map("{}[i] = A[{}]".format, outputs, subscripts)]
    types = dict.fromkeys("AB", "int32"), dict.fromkeys(outputs, "int32")
    executor(over_vectors("\n".join(lines), *types))(A=a, B=b, **outputs)
    for (text, index), found in zip(subscripts.items(), outputs.values(), strict=True):
        assert found.tolist() == [a[k] if 0 <= k < 30 else 0 for k in index], text


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_multiple_of_a_long_axis_stays_out_of_range(target):
    count, types = 140_000, ({"A": "int8"}, {"Y": "int8"})
    y = np.ones(count, "int8")
    st.build(over_vectors("Y[i] = A[i * 32768]", *types), target)(A=np.full(count, 7, "int8"), Y=y)
    assert np.flatnonzero(y).tolist() == [0, 1, 2, 3, 4]


def test_a_float_beyond_an_integer_type_gives_its_nearest_end(executor):
    expected = {
        'T.cast(A[i], "int32")': [0, GREATEST, LEAST, -2, 300],
        'T.cast(A[i], "uint8")': [0, 255, 0, 0, 255],
        'T.cast(A[i], "bool")': [1] * 5,
    }
    check(executor, "float32", expected, "int64", A=[NAN, 3e9, -INF, -2.9, 300.5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nan_survives_and_compares_as_in_numpy(executor, dtype):
    expected = {
        "A[i] != B[i]": [1, 1, 0, 1],
        "not A[i] < B[i]": [1, 1, 1, 1],
        "T.isnan(A[i])": [1, 1, 0, 0],
        "(A[i] > 0) == (B[i] > 0)": [1, 1, 1, 0],
        "A[i] * 0.0": [NAN, NAN, 0, NAN],
        "0.0 / B[i]": [NAN, NAN, 0, -0.0],
        "A[i] / 0.0": [NAN, NAN, INF, INF],
        f'T.min(A[i], T.{dtype}("inf"))': [NAN, NAN, 1, INF],
    }
    found = results(
        executor, dtype, list(expected), "float32", A=[NAN, NAN, 1, INF], B=[NAN, 0, 1, -2]
    )
    np.testing.assert_array_equal(list(found.values()), list(expected.values()))


def test_literals_are_exact_in_a_kernel_of_doubles(executor):
    body = """\
tenth = 0.1
Y[i] = T.if_then_else(A[i] > 0, 0.7, 0.3) + T.log(3.0) + tenth + i * 0.2 + T.atan2(A[i], 0.1)
Z[i] = 1e300"""
    a, y, z = np.array([2.0, -1]), np.zeros(2), np.zeros(2)
    executor(over_vectors(body, {"A": "float64"}, dict.fromkeys("YZ", "float64")))(A=a, Y=y, Z=z)
    expected = np.array([0.7, 0.5]) + np.log(3) + 0.1 + np.arctan2(a, 0.1)
    np.testing.assert_allclose(y, expected, rtol=1e-15)
    assert z.tolist() == [1e300] * 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
def test_functions_keep_their_digits_near_0(executor, dtype, tolerance):
    names, a = (
        ["tanh", "sinh", "asin", "asinh", "atanh", "log1p"],
        np.array([1e-8, -3e-5, 0.3], dtype),
    )
    found = results(executor, dtype, [f"T.{name}(A[i])" for name in names], A=a)
    expected = [getattr(np, name)(a.astype("float64")) for name in names]
    np.testing.assert_allclose(list(found.values()), expected, rtol=tolerance)


def test_python_operators_mean_what_they_do_in_python(executor):
    a = [7.5, -7.5, 2]
    texts = ["{} ** 2", "2 ** {}", "abs({})", "max({}, 1, -4)", "{} // 2", "{} % -2", "{} / 4"]
    found = results(executor, "float64", [text.format("A[i]") for text in texts], A=a)
    expected = [[eval(text.format(f"({x})")) for x in a] for text in texts]
    np.testing.assert_allclose(list(found.values()), expected, rtol=1e-15)
    check(
        executor,
        "int32",
        {"A[i] / 2": [3.5, -2], "T.sqrt(A[i] * A[i])": [7, 4]},
        "float32",
        A=[7, -4],
    )


@pytest.mark.parametrize(
    "bounds", ["n - 1, -1, -1", "0, -5, -2", "A[i], 0, -3", "0, 7, A[i]", "3, 0", "0, -1"]
)
def test_loops_count_as_in_python(executor, bounds):
    body = f"for q in range({bounds}):\n    Y[i] = Y[i] * 5 + q + A[q]"
    a, y = ints(7, -2, 3), np.ones(3, "int32")
    executor(over_vectors(body, {"A": "int32"}, {"Y": "int32"}))(A=a, Y=y)
    expected = [1, 1, 1]
    for i in range(3):
        for q in eval(f"range({bounds})", {"n": 3, "A": a.tolist(), "i": i}):
            expected[i] = expected[i] * 5 + q + (int(a[q]) if 0 <= q < 3 else 0)
    assert y.tolist() == expected


def test_a_temporary_of_no_elements(executor):
    func = function(
        "y",
        """
        I = T.dense_fixed(2)
        Empty = T.dense_fixed(0)
        Y = T.match_sparse_buffer(y, (I,), "int32")
        with T.sp_iter([I], "S", "each") as [i]:
            Nothing = T.alloc_sparse_buffer((Empty,), "int32")
            Nothing[Y[i]] = 4
            Y[i] = Nothing[Y[i]]
        """,
    )
    y = ints(0, 1)
    executor(func)(y)
    assert y.tolist() == [0, 0]


@pytest.mark.parametrize("rows", [1, 64])
def test_a_temporary_that_memory_cannot_hold_is_an_error(rows):
    func = function(
        "y, n: T.int32, width: T.int64",
        """
        I = T.dense_fixed(n)
        F = T.dense_fixed(width, "int64")
        Y = T.match_sparse_buffer(y, (I,), "int32")
        with T.sp_iter([I], "S", "each") as [i]:
            Row = T.alloc_sparse_buffer((F,), "int32")
            Row[Y[i]] = 4
            Y[i] = Row[Y[i] * Y[i]]
        """,
    )
    with pytest.raises(st.SparseTIRError, match="not enough memory for a temporary"):
        st.build(func)(Y=np.zeros(rows, "int32"), width=2**55)


def test_a_plain_buffer_is_guarded_outside_iterations_too(executor):
    func = function(
        "ids, y",
        """
        I = T.dense_fixed(3)
        Ids = T.match_sparse_buffer(ids, (I,), "int32")
        Y = T.match_buffer(y, (3,), "int32")
        for q in range(3):
            Y[Ids[q]] = Y[q + 2] + 1
        """,
    )
    y = ints(0, 0, 5)
    executor(func)(ints(1, 2**30, -1), y)
    assert y.tolist() == [0, 6, 5]


def nested(form, start, count):
    for k in range(count):
        start = form.format(start, k=k)
    return start


def test_deep_expressions_compile(executor):
    """Each of these once took time exponential in its depth."""
    # Six steps through these lead back to the start.
    a = np.float32([1, 2, 0, 4, 3])
    deep = [nested("T.max({}, A[i] - {k})", "A[i]", 24), nested('A[T.cast({}, "int32")]', "i", 13)]
    found = results(executor, "float32", deep, A=a)
    assert list(found.values()) == [a.tolist()] * 2
    chain = "\n".join(["t0 = A[i]", *(f"t{k + 1} = t{k} * t{k} + t{k}" for k in range(24))])
    y, expected = np.zeros(3, "int32"), ints(1, 2, 3)
    executor(over_vectors(f"{chain}\nY[i] = t24", {"A": "int32"}, {"Y": "int32"}))(A=expected, Y=y)
    for _ in range(24):
        expected = expected * expected + expected
    assert y.tolist() == expected.tolist()


def test_a_sum_as_long_as_the_limit_allows():
    terms = " + ".join(["A[i]"] * (MOST_DEPTH - 1))
    for executor in (st.interpret, st.build):
        check(executor, "float32", {terms: [MOST_DEPTH - 1]}, A=[1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[i] = " + " + ".join(["A[i]"] * (MOST_DEPTH + 1)), "nested more than 500 deep"),
        ("Y[i] = " + " + ".join(["A[i]"] * 5000), "nested more than 500 deep"),
        ("Y[i] = " + nested("({}) ** 2", "A[i]", 30), "the limit is 20000"),
        (
            "".join(" " * k + f"if i < {k}:\n" for k in range(MOST_NESTING))
            + " " * 40
            + "Y[i] = 1",
            "nest at most 32 deep",
        ),
        ("assert A[i] > 0\nY[i] = 1", "takes no assert about its arguments"),
        ("Y[i] = A[i] & 1", "bit operations take integers"),
    ],
    ids=["deep", "unreadable", "large", "nested", "assert", "bits"],
)
def test_refusals_name_their_cause(body, message):
    with pytest.raises(st.ProgramError, match=message):
        over_vectors(body, {"A": "float32"}, {"Y": "float32"})
