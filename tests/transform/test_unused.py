import numpy as np
import pytest
import scipy.sparse
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source
from sparsetir.transform import ExtractPreprocess, RemovePreprocess, RemoveUnusedArgs
from tests.kernels import CASES, garbage
from tests.kernels.snippets import floats, function, ints
from tests.transform.passes import at_stage, call_with_known, parameters, run_pass

ROW_SUM = function(
    "a, spare, y, bare, indptr, indices, n: T.int32, k: T.int32, alpha: T.float32",
    """
    I = T.dense_fixed(n)
    J = T.sparse_variable(I, (2, 5), (indptr, indices))
    K = T.dense_fixed(k)
    A = T.match_sparse_buffer(a, (I, J))
    Spare = T.match_sparse_buffer(spare, (K,))
    Y = T.match_sparse_buffer(y, (I,))
    with T.sp_iter([I, J], "SR", "total") as [i, j]:
        with T.init():
            Y[i] = 0.0
        Y[i] += A[i, j]
    """,
)


def trimmed(func, stage):
    return run_pass(RemoveUnusedArgs, at_stage(func, stage))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_is_dropped(stage, build):
    kernel = build(trimmed(ROW_SUM, stage))
    # Only lowering shows that no coordinate is read.
    assert parameters(kernel) == ["a", "y", "indptr", *["indices"] * (stage == 1), "n"]
    # The first row repeats coordinates, so it is longer than the axis.
    arguments = {"a": floats(1, 2, 4, 8, 16), "y": garbage(3), "n": 3}
    arguments |= {"indptr": ints(0, 4, 4, 5), "indices": ints(0, 0, 1, 1, 0)}
    call_with_known(kernel, arguments)
    assert arguments["y"].tolist() == [15, 0, 16]
    with pytest.raises(st.InputError, match="must never fall"):
        call_with_known(kernel, arguments | {"indptr": ints(0, 9, 4, 5)})


def test_a_matrix_brings_only_what_remains():
    matrix = scipy.sparse.csr_array(np.array([[1, 2], [0, 4], [8, 16]], "float32"))
    kernel = st.build(trimmed(ROW_SUM, 2))
    for given in (matrix, matrix.tocsc()):
        kernel(A=given, Y=(y := garbage(3)))
        assert y.tolist() == [3, 4, 24]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_keeps_its_meaning(name, stage, rng):
    func = trimmed(CASES[name].func, stage)
    assert_structural_equal(from_source(func.script()), func)
    assert_structural_equal(run_pass(RemoveUnusedArgs, func), func)
    kernel = st.build(func)
    CASES[name].check(lambda **arguments: call_with_known(kernel, arguments), rng)


def test_a_fused_loop_needs_no_indptr_and_its_search_no_indices():
    func = at_stage(CASES["sddmm_fused"].func, 2)
    search, product = (
        st.build(run_pass(RemoveUnusedArgs, st.lower_sparse_buffer(run_pass(half, func))))
        for half in (ExtractPreprocess, RemovePreprocess)
    )
    assert list(search.signature.buffers) == ["J_indptr", "mid_0"]
    assert list(product.signature.buffers) == ["X", "Y", "Out", "J_indices", "mid_0"]


def test_a_searched_axis_is_still_checked(rng):
    case = CASES["spmm_dense_iteration"]
    arguments, _ = case.make(rng)
    arguments["indices"] = 8 - arguments["indices"]
    with pytest.raises(st.InputError, match="must be sorted"):
        call_with_known(st.build(trimmed(case.func, 3)), arguments)


def test_an_array_that_gives_a_size_stays(build):
    func = function(
        "a, spare, y",
        """
        n = T.int32()
        I = T.dense_fixed(n)
        O = T.dense_fixed(1)
        A = T.match_sparse_buffer(a, (I,))
        Y = T.match_sparse_buffer(y, (O,))
        with T.sp_iter([O], "S", "count") as [o]:
            Y[o] = T.cast(n, "float32")
        """,
    )
    build(trimmed(func, 1))(garbage(7), y := garbage(1))
    assert y.tolist() == [7]


def test_a_dropped_array_is_written_as_none():
    text = trimmed(ROW_SUM, 2).script()
    assert "(indptr, None)" in text
    with pytest.raises(st.ProgramError, match="the indices of axis J is None"):
        from_source(ROW_SUM.script().replace("(indptr, indices)", "(indptr, None)"))
