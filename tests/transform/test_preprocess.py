import numpy as np
import pytest

import sparsetir as st
from sparsetir.transform import ExtractPreprocess, RemovePreprocess, RemoveUnusedArgs
from tests.kernels import CASES, garbage
from tests.kernels.snippets import floats, function, ints
from tests.transform.passes import at_stage, call_with_known, parameters, run_pass

SCALED_SUM = function(
    "a, y, indptr, indices",
    """
    I = T.dense_fixed(3)
    J = T.sparse_variable(I, (4, 4), (indptr, indices))
    A = T.match_sparse_buffer(a, (I, J))
    Y = T.match_sparse_buffer(y, (I,))
    Doubled = T.alloc_sparse_buffer((I, J))
    Scaled = T.alloc_sparse_buffer((I, J))
    Bias = T.alloc_sparse_buffer((I,), scope="local")
    with T.sp_iter([I, J], "SS", "double") as [i, j]:
        T.sp_iter_attr({"preprocess": True})
        Doubled[i, j] = A[i, j] * 2.0
    with T.sp_iter([I], "S", "rows") as [i]:
        with T.sp_iter([J], "S", "scale") as [j]:
            T.sp_iter_attr({"preprocess": True})
            Scaled[i, j] = Doubled[i, j] + T.cast(j, "float32")
    with T.sp_iter([I], "S", "bias") as [i]:
        T.sp_iter_attr({"preprocess": True})
        Bias[i] = T.cast(i, "float32")
    with T.sp_iter([I, J], "SR", "total") as [i, j]:
        with T.init():
            Y[i] = Bias[i]
        Y[i] += Scaled[i, j]
    """,
)


def halves(func):
    return run_pass(ExtractPreprocess, func), run_pass(RemovePreprocess, func)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_halves_do_the_work_of_the_whole(stage, build):
    first, second = map(build, halves(at_stage(SCALED_SUM, stage)))
    y, scaled, bias = floats(-1, -1, -1), garbage(4), garbage(3)
    arguments = (floats(2, 3, 4, 5), y, ints(0, 2, 2, 4), ints(1, 3, 0, 1), scaled, bias)
    first(*arguments)
    assert (y.tolist(), scaled.tolist(), bias.tolist()) == ([-1] * 3, [5, 9, 8, 11], [0, 1, 2])
    scaled[0] += 100
    second(*arguments)
    assert y.tolist() == [114, 1, 21]


@pytest.mark.parametrize("name", ["sddmm_fused", "sddmm_softmax_spmm"])
@pytest.mark.parametrize("trimmed", [False, True])
def test_row_searches_run_ahead(name, trimmed, build, rng):
    funcs = halves(at_stage(CASES[name].func, 2))
    assert "while" in funcs[0].script() and "binary_search_block" not in funcs[1].script()
    if trimmed:
        funcs = [run_pass(RemoveUnusedArgs, st.lower_sparse_buffer(func)) for func in funcs]
    first, second = map(build, funcs)
    arguments, expected = CASES[name].make(rng)
    for buffer in first.signature.buffers.values():
        if buffer.name.startswith("mid_"):
            arguments[buffer.handle] = np.full(arguments[buffer.shape[0]], -1, "int32")
    call_with_known(first, arguments)
    call_with_known(second, arguments)
    for output, value in expected.items():
        np.testing.assert_allclose(arguments[output], value, rtol=1e-4, atol=1e-5)


def test_two_searches_cross_in_one_order(build):
    func = function(
        "y, outer, inner",
        """
        I = T.dense_fixed(3)
        J = T.dense_variable(I, (2, 3), outer)
        K = T.dense_variable(J, (2, 4), inner)
        Y = T.match_sparse_buffer(y, (I, J, K))
        with T.sp_iter([T.fuse(I, J, K)], "SSS", "label") as [i, j, k]:
            Y[i, j, k] = 100 * i + 10 * j + k
        """,
    )
    first, second = map(build, halves(at_stage(func, 2)))
    assert parameters(first) == parameters(second)
    searches = first.signature.params[3:]
    assert [param.name for param in searches] == ["mid_0", "mid_1"]
    rows = [garbage(param.shape, "int32") for param in searches]
    arguments = (y := garbage(4), ints(0, 2, 2, 3), ints(0, 1, 3, 4), *rows)
    first(*arguments)
    second(*arguments)
    assert y.tolist() == [0, 10, 11, 200]


def test_row_ids_are_a_trailing_parameter_and_are_checked(rng):
    case = CASES["sddmm_fused"]
    first, second = map(st.build, halves(at_stage(case.func, 2)))
    assert parameters(first) == parameters(second)
    assert first.signature.params[-1].name == "mid_0"
    arguments, _ = case.make(rng)
    rows = np.full(arguments["nnz"], 99, "int32")
    with pytest.raises(st.InputError, match=r"mid_0.* holds 99"):
        second(**arguments, mid_0=rows)
    first(**arguments, mid_0=rows)
    np.testing.assert_array_equal(rows, np.repeat(np.arange(10), np.diff(arguments["indptr"])))


@pytest.mark.parametrize("stage", [1, 2])
def test_without_preprocessing(stage, build, rng):
    case = CASES["spmm_csr"]
    first, second = map(build, halves(at_stage(case.func, stage)))
    arguments, _ = case.make(rng)
    first(**arguments)
    np.testing.assert_array_equal(arguments["y"], garbage((11, 7)))
    case.check(second, rng)


@pytest.mark.parametrize("make_pass", [ExtractPreprocess, RemovePreprocess])
def test_stage_three_is_refused(make_pass):
    with pytest.raises(st.ProgramError, match=r"takes stage I or II, but .* is at stage III"):
        run_pass(make_pass, at_stage(SCALED_SUM, 3))
