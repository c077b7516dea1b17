"""The simulator on what TVM's code generator emits."""

import itertools

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
import pytest
import scipy.special
from tvm import tirx

from sparsetir import SimulationError
from sparsetir.sim import Simulator
from tests.sim.harness import floats, region
from tests.sim.tvm_sources import THREADS, buffer, generate, vectorized

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"]
TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "float64": 1e-14}

# Each operation in TVM, and in NumPy.
ARITHMETIC = {
    "polynomial": (lambda a, b: a * b + a + tirx.const(2, a.ty.dtype), lambda a, b: a * b + a + 2),
    "max": (tirx.max, np.maximum),
    "min": (tirx.min, np.minimum),
}
SELECT = {
    "select": (lambda a, b: tirx.Select(a < b, b - a, a), lambda a, b: np.where(a < b, b - a, a)),
}
INTEGER_ARITHMETIC = {
    "quotient": (tirx.floordiv, np.floor_divide),
    "remainder": (tirx.floormod, np.mod),
    "bits": (lambda a, b: (a ^ b) | (a & b), np.bitwise_or),
}
FUNCTIONS = {
    name: (lambda a, b, name=name: getattr(tirx, name)(a), lambda a, b, f=function: f(a))
    for name, function in {
        "exp": np.exp,
        "log": np.log,
        "sqrt": np.sqrt,
        "rsqrt": lambda a: a**-0.5,
        "tanh": np.tanh,
        "erf": scipy.special.erf,
        "floor": np.floor,
        "ceil": np.ceil,
        "sigmoid": scipy.special.expit,
    }.items()
} | {
    "abs": (lambda a, b: tirx.abs(a - b), lambda a, b: abs(a - b)),
    "divide": (lambda a, b: a / b, np.divide),
}
POWER = {"pow": (tirx.pow, np.power)}


def call(source, arrays, *scalars):
    regions = [region(f"B{i}", array) for i, array in enumerate(arrays)]
    Simulator(source).run([*(r.address for r in regions), *scalars], regions)


def evaluate(operations, a, b, widths=(1,)):
    """The results, indexed by operation, vector width and element."""

    def kernel(thread, A, B, C):
        def statement(row, operation, lanes):
            def store(i):
                return tirx.BufferStore(C, operation(A[i], B[i]), [row * a.size + i])

            part = tirx.Var("part", "int32")
            body = vectorized(lanes, part * THREADS + thread, store)
            return tirx.For(part, 0, a.size // (THREADS * lanes), tirx.ForKind.SERIAL, body)

        cases = itertools.product(operations, widths)
        return [statement(row, *case) for row, case in enumerate(cases)]

    results = np.zeros((len(operations), len(widths), a.size), a.dtype)
    call(generate([a.dtype.name] * 3, kernel), [a, b, results])
    return results


def check(operations, dtype, widths):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 5 if dtype in FLOATS else 10, (2, THREADS * max(widths))).astype(dtype)
    if dtype.startswith("int"):
        a[::3] *= -1
    results = evaluate([ours for ours, _ in operations.values()], a, b, widths)
    wide = "float64" if dtype in FLOATS else "int64"
    for (name, (_, theirs)), result in zip(operations.items(), results, strict=True):
        expected = [theirs(a.astype(wide), b.astype(wide))] * len(widths)
        tolerance = TOLERANCE.get(dtype, 0)
        np.testing.assert_allclose(result.astype(wide), expected, tolerance, err_msg=name)


def float_operations(dtype):
    # TVM refuses pow in bfloat16.
    return ARITHMETIC | FUNCTIONS | ({} if dtype == "bfloat16" else POWER)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(dtype):
    check(float_operations(dtype) | SELECT, dtype, [1, 2, 4])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_eight_narrow_floats(dtype):
    # TVM has no CUDA type for eight conditions, so it cannot select.
    check(float_operations(dtype), dtype, [8])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    check(ARITHMETIC | SELECT | INTEGER_ARITHMETIC, dtype, [1, 2, 4])


def test_booleans():
    a, b = np.random.default_rng(0).random((2, THREADS)) < 0.5
    results = evaluate([tirx.And, tirx.Or, lambda a, b: tirx.Not(a)], a, b)
    np.testing.assert_array_equal(results[:, 0], [a & b, a | b, ~a])


@pytest.mark.parametrize("dtype", [*FLOATS, "int64"])
def test_casts(dtype):
    a = np.linspace(0, 100, THREADS * 4).astype(dtype)
    others = [*FLOATS, *INTEGERS, "bool"]
    casts = [lambda a, b, other=other: a.astype(other).astype(dtype) for other in others]
    for other, result in zip(others, evaluate(casts, a, a, [1, 4]), strict=True):
        expected = a.astype("float64").astype(other).astype("float64").astype(dtype)
        np.testing.assert_array_equal(result, [expected] * 2, err_msg=other)


@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_and_nan(dtype):
    # TVM prints these constants in bfloat16 as names that no CUDA header has.
    literal = "float32" if dtype == "bfloat16" else dtype
    specials = [np.inf, -np.inf, np.nan, 1.0]
    a = np.resize(specials, THREADS).astype(dtype)
    operations = [
        lambda a, b, x=x: (a.astype(literal) * tirx.const(x, literal)).astype(dtype)
        for x in specials
    ]
    operations.append(lambda a, b: tirx.isnan(a.astype(literal)).astype(dtype))
    results = evaluate(operations, a, a)[:, 0].astype("float64")
    wide = a.astype("float64")
    np.testing.assert_array_equal(results, [*np.outer(specials, wide), np.isnan(wide)])


def reverse_through(scope, length, barrier=True):
    def kernel(thread, X, Y, scale):
        tile = buffer("tile", length, "float32", scope)
        sync = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", scope))
        return [
            tirx.AllocBuffer(tile),
            tirx.BufferStore(tile, X[thread] * scale, [length - 1 - thread]),
            *([sync] if barrier else []),
            tirx.BufferStore(Y, tile[length - THREADS + thread], [thread]),
        ]

    return generate(["float32"] * 2, kernel, scalars=["float32"])


@pytest.mark.parametrize(
    ("scope", "length"), [("shared", 32), ("shared.dyn", 32), ("shared.dyn", 20_000)]
)
def test_shared_memory(scope, length):
    x, y = floats(THREADS), floats(THREADS)
    with pytest.raises(SimulationError, match=r"data race on shared tile\[\d+\]"):
        call(reverse_through(scope, length, barrier=False), [x, y], 0.5)
    call(reverse_through(scope, length), [x, y], 0.5)
    assert (y == x[::-1] / 2).all()


def test_a_local_array():
    def kernel(thread, Y, index):
        own = buffer("own", 2, "float32", "local")
        store = tirx.BufferStore(own, Y[thread] + 1, [index])
        return [tirx.AllocBuffer(own), store, tirx.BufferStore(Y, own[1], [thread])]

    source, y = generate(["float32"], kernel, scalars=["int32"]), floats(THREADS)
    with pytest.raises(SimulationError, match=r"uninitialised read of local own\[1\]"):
        call(source, [y], 0)
    with pytest.raises(SimulationError, match=r"out-of-bounds write of local own\[2\]"):
        call(source, [y], 2)
    call(source, [y], 1)
    assert (y == floats(THREADS) + 1).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("lanes", [2, 4, 8])
def test_a_misaligned_vector_of_narrow_floats(dtype, lanes):
    def kernel(thread, X, Y):
        return [vectorized(lanes, thread, lambda i: tirx.BufferStore(Y, X[i], [i]))]

    count, source = THREADS * lanes, generate([dtype] * 2, kernel)
    x, y = floats(count + lanes).astype(dtype), np.zeros(count, dtype)
    with pytest.raises(SimulationError, match=r"misaligned read of global B0\[0\]"):
        call(source, [x[lanes // 2 :], y])
    call(source, [x[lanes:], y])
    assert (y == x[lanes:]).all()


def test_launches_run_in_order_and_a_report_names_the_right_one():
    def first(thread, X, Y, shift):
        return [tirx.BufferStore(X, X[thread] + 1, [thread])]

    def second(thread, X, Y, shift):
        add = tirx.call_extern("float32", "atomicAdd", tirx.address_of(Y[0]), X[shift - thread])
        return [tirx.Evaluate(add)]

    source = generate(["float32"] * 2, first, second, scalars=["int32"])
    x, y = floats(THREADS), floats(1)
    with pytest.raises(SimulationError, match="in kernel run_kernel_1,"):
        call(source, [x, y], THREADS)
    call(source, [x, y], THREADS - 1)
    assert y[0] == sum(range(1, THREADS + 1))


@pytest.mark.parametrize(
    ("scalars", "reason"), [([], "Expected 2 arguments"), ([0.5], "Mismatched type")]
)
def test_the_launcher_checks_its_arguments(scalars, reason):
    source = generate(["int32"], lambda t, Y, n: [tirx.BufferStore(Y, n, [t])], scalars=["int32"])
    with pytest.raises(SimulationError, match=reason):
        call(source, [np.zeros(THREADS, "int32")], *scalars)
