"""``from_source`` gives back what ``script`` printed."""

import pytest
from tvm import IRModule
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source
from sparsetir.script import ir as I
from sparsetir.script import tir as T
from tests.kernels import CASES
from tests.kernels.snippets import function


def assert_round_trip(original):
    assert_structural_equal(from_source(original.script()), original)


def stages(func):
    positions = st.lower_sparse_iter(func)
    return func, positions, st.lower_sparse_buffer(positions)


@pytest.mark.parametrize("name", CASES)
def test_every_stage(name):
    for func in stages(CASES[name].func):
        assert_round_trip(func)


@pytest.mark.parametrize("name", CASES)
def test_after_specialize(name, rng):
    case = CASES[name]
    arguments, _ = case.make(rng)
    sizes = {p: arguments[p.name] for p in case.func.params if type(arguments.get(p.name)) is int}
    fixed = case.func.specialize(sizes)
    assert len(fixed.params) == len(case.func.params) - len(sizes)
    assert_round_trip(fixed)
    assert_round_trip(st.lower_sparse_iter(fixed))


@pytest.mark.parametrize("stage", range(3))
def test_specialize_of_one_size_at_each_stage(stage):
    func = stages(CASES["spmm_csr"].func)[stage]
    assert_round_trip(func.specialize({p: 16 for p in func.params if p.name == "feat"}))


def test_modules():
    funcs = {name: CASES[name].func for name in ("spmm_csr", "row_softmax")}
    module = IRModule({name: f.with_attr("global_symbol", name) for name, f in funcs.items()})
    for lowered in stages(module):
        assert_round_trip(lowered)


def test_a_module_written_as_a_class():
    @I.ir_module
    class Module:
        @T.prim_func
        def clear(y: T.handle, n: T.int32):
            Row = T.dense_fixed(n)
            Y = T.match_sparse_buffer(y, (Row,))
            with T.sp_iter([Row], "S", "clear") as [i]:
                Y[i] = 0.0

        @T.prim_func(private=True)
        def plain(Y: T.Buffer((4,), "float32")):
            Y[0] = 1.0

    assert 'with T.sp_iter([Row], "S", "clear") as [i]:' in Module.script()
    assert_round_trip(Module)


SAMPLES = {
    "a format alone": """
        I = T.dense_fixed(n)
        J = T.sparse_fixed(I, (n, 2), p, "int64", sorted=False)
        A = T.match_sparse_buffer(a, (I, J), "float16", default_value=-1)
        T.evaluate(0)
    """,
    "sizes that are no parameters": """
        rows = T.int64()
        nnz = T.var("int64")
        width = T.int32()
        I = T.dense_fixed(rows, "int64")
        J = T.sparse_variable(I, (n, nnz), (p, q), "int64")
        K = T.dense_fixed(width)
        A = T.match_sparse_buffer(a, (I, J, K))
        with T.sp_iter([I, J, K], "SSS") as [i, j, k]:
            A[i, j, k] = 0.0
    """,
    "sizes that only shapes use": """
        rows = T.int64()
        width = T.int32()
        spare = T.int64()
        I = T.dense_fixed(n)
        A = T.match_buffer(a, (rows, width))
        P = T.match_sparse_buffer(p, (I,), extra_storage=spare)
        with T.sp_iter([I], "S") as [i]:
            A[i, 0] = P[i]
    """,
    "temporaries and scalars": """
        I = T.dense_fixed(n)
        A = T.match_sparse_buffer(a, (I,), extra_storage=1, default_value=n)
        Sparse = T.alloc_sparse_buffer((I, I), "int64", "local", default_value=3)
        Plain = T.alloc_buffer((n,), "float64")
        with T.sp_iter([I], "S", "with-dash") as [i]:
            T.sp_iter_attr({"preprocess": True, "note": "it's"})
            Own = T.alloc_sparse_buffer((I,))
            x = A[i + 1]
            twice: T.let = x * 2
            Own[i] = twice
            Plain[i] = Own[i] + Sparse[i, 0]
    """,
    "iterations in loops": """
        I = T.dense_fixed(n)
        A = T.match_sparse_buffer(a, (I,))
        for s in range(n):
            for t in range(s):
                with T.sp_iter([I], "S") as [i]:
                    A[i] += s * t
    """,
    "extreme constants": """
        I = T.dense_fixed(n)
        A = T.match_sparse_buffer(a, (I,), default_value=T.infinity("float32"))
        with T.sp_iter([I], "S") as [i]:
            A[i] = T.max(A[i + 1] * 0.1, T.min_value("float32"))
    """,
}


@pytest.mark.parametrize("body", SAMPLES.values(), ids=SAMPLES)
def test_constructs_that_the_kernels_lack(body):
    for func in stages(function("a, p, q, n: T.int32", body)):
        assert_round_trip(func)


def test_a_size_that_only_an_axis_uses():
    body = """
        nnz = T.int64()
        I = T.dense_fixed(4)
        J = T.dense_variable(I, (8, nnz), p, "int64")
        T.evaluate(0)
    """
    func = function("p", body)
    # No shape defines the variable, so TVM counts it as free.
    assert_structural_equal(from_source(func.script()), func, map_free_vars=True)


def test_a_buffer_parameter_that_shares_its_sizes():
    func = from_source("""
        n = TypeVar("n")

        @T.prim_func
        def kernel(a: T.handle, B: T.Buffer((n, "m"), "float32")):
            I = T.dense_fixed(n)
            A = T.match_sparse_buffer(a, (I,))
            with T.sp_iter([I], "S") as [i]:
                A[i] = B[i, m - 1]
    """)
    for lowered in stages(func):
        assert_round_trip(lowered)


def test_the_text_is_tidy():
    func = CASES["spmm_bsr"].func
    text = func.script()
    assert str(func) == repr(func) == text
    assert '"SSRSR", "bsrmm") as [i, bi, bj, f, j]:\n        T.sp_iter_attr({"origin"' in text
    assert "    J = T.sparse_variable(I, (cols, nnz), (indptr, indices))\n" in text
    assert "T.iter" not in text
    assert "sblock" not in text
    assert max(map(len, text.splitlines())) <= 100
