import numpy as np
import pytest
from tvm import IRModule, tirx

import sparsetir as st
from sparsetir.transform import RemoveUnusedArgs
from tests.kernels import CASES, garbage
from tests.kernels.snippets import floats, function, ints
from tests.kernels.structures import values
from tests.transform.passes import at_stage, parameters, run_pass

ELL, CSR = CASES["spmm_ell"].func, CASES["spmm_csr"].func


def specialized(func, name, idx_map):
    return run_pass(RemoveUnusedArgs, st.specialize_buffer(func, name, idx_map))


@pytest.mark.parametrize(
    "idx_map",
    [
        lambda i, j: i + j - 1,
        lambda i, j: (i + j - 1,),
        tirx.IndexMap.from_func(lambda i, j: [i + j - 1], index_dtype="int32"),
    ],
    ids=["value", "tuple", "IndexMap"],
)
def test_a_band_needs_no_indices_and_stays_in_bounds(idx_map, build, rng):
    kernel = build(specialized(at_stage(ELL, 2), "Nbr_indices", idx_map))
    assert "indices" not in parameters(kernel)
    w, x, y = values(rng, 6, 3), values(rng, 6, 5), garbage((6, 5))
    kernel(w=w, x=x, y=y)
    padded = np.pad(x, ((1, 1), (0, 0)))
    expected = sum(w[:, [j]] * padded[j : j + 6] for j in range(3))
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_dense_input(stage, build, rng):
    kernel = build(specialized(at_stage(CSR, stage), "X", lambda j, f: j * 10 + f))
    arguments, _ = CASES["spmm_csr"].make(rng)
    del arguments["x"]
    kernel(**arguments)
    x = np.arange(9)[:, None] * 10 + np.arange(7)
    products = arguments["w"][:, None] * x[arguments["indices"]]
    expected = [rows.sum(axis=0) for rows in np.split(products, arguments["indptr"][1:-1])]
    np.testing.assert_allclose(arguments["y"], expected, rtol=1e-4, atol=1e-4)


def test_a_constant_in_a_module(build):
    module = st.specialize_buffer(IRModule({"main": CSR}), "W", lambda i, j: 1)
    kernel = build(run_pass(RemoveUnusedArgs, module["main"]))
    y = garbage((2, 1))
    kernel(x=floats([1], [10]), y=y, indptr=ints(0, 2, 3), indices=ints(0, 1, 1))
    assert y.tolist() == [[11], [10]]


@pytest.mark.parametrize(("width", "expected"), [(2, [21, 320]), (3, [321, 20])])
def test_an_indptr_at_stage_three(width, expected, build):
    """Rows of 3 run past the 4 entries, and what lies there counts as 0."""
    kernel = build(specialized(at_stage(CSR, 3), "Nbr_indptr", lambda i: i * width))
    x, y = floats([1], [10], [100], [5]), garbage((2, 1))
    kernel(w=floats(1, 2, 3, 4), x=x, y=y, indices=ints(0, 1, 2, 3))
    assert y.ravel().tolist() == expected


def test_an_index_that_passes_through_a_variable_is_guarded(build):
    func = function(
        "ids, x, y",
        """
        T.func_attr({"sparse_tir_level": 1})
        I = T.dense_fixed(3)
        Ids = T.match_sparse_buffer(ids, (I,), "int32")
        X = T.match_sparse_buffer(x, (I,))
        Y = T.match_sparse_buffer(y, (I,))
        T.assume_buffer_domain(Ids, [0, 2])
        for i in range(3):
            with T.block("gather"):
                vi = T.axis.spatial(3, i)
                source = Ids[vi]
                Y[vi] = X[source]
        """,
    )
    build(specialized(func, "Ids", lambda i: i * 2))(floats(1, 2, 3), y := garbage(3))
    assert y.tolist() == [1, 3, 0]


@pytest.mark.parametrize(
    ("stage", "name", "idx_map", "message"),
    [
        (1, "Nbr_indices", lambda i, j: j, "get their names in stage II"),
        (2, "Nbr_indptr", lambda i: i, "call lower_sparse_buffer first"),
        (2, "Z", lambda i: i, "there is no buffer 'Z'"),
        (2, "Y", lambda i, f: 0, "Y is written"),
        (2, "X", lambda j: j, "must take the 2 indices of X"),
        (2, "X", tirx.IndexMap.from_func(lambda j: [j]), "must take the 2 indices of X"),
        (2, "X", lambda j, f: (j, f), "must give one value"),
        (2, "X", lambda j, f: None, "must give a number"),
        (2, "X", 3, "must be a function"),
    ],
)
def test_mistakes(stage, name, idx_map, message):
    with pytest.raises(st.ProgramError, match=message):
        st.specialize_buffer(at_stage(CSR, stage), name, idx_map)
