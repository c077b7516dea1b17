"""Rules that are written by hand, over formats that are described in TVMScript."""

import numpy as np
import pytest
import scipy.sparse
import tvm
from numpy.testing import assert_array_equal
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import tir as T
from tests.formats.subjects import SDDMM, SPMM, kernel_of, matrix, numbers, product_of, rows_of
from tests.kernels import garbage


@T.prim_func
def bsr(
    a: T.handle,
    indptr: T.handle,
    indices: T.handle,
    m: T.int32,
    n: T.int32,
    nnz: T.int32,
    size: T.int32,
) -> None:
    IO = T.dense_fixed(m)
    JO = T.sparse_variable(IO, (n, nnz), (indptr, indices), "int32")
    II = T.dense_fixed(size)
    JI = T.dense_fixed(size)
    A = T.match_sparse_buffer(a, (IO, JO, II, JI), "float32")
    T.evaluate(0)


@T.prim_func
def ell(
    a: T.handle,
    indptr_i: T.handle,
    indices_i: T.handle,
    indices_j: T.handle,
    m: T.int32,
    n: T.int32,
    count: T.int32,
    width: T.int32,
) -> None:
    O = T.dense_fixed(1)
    I = T.sparse_variable(O, (m, count), (indptr_i, indices_i))
    J = T.sparse_fixed(I, (n, width), indices_j)
    A = T.match_sparse_buffer(a, (O, I, J), "float32")
    T.evaluate(0)


def bsr_rule(**changes):
    arguments = {
        "name": "4",
        "new_format_desc": bsr.specialize({bsr.params[-1]: 4}),
        "buffers_to_rewrite": ["A"],
        "axes_before_rewrite": ["I", "J"],
        "axes_after_rewrite": ["IO", "JO", "II", "JI"],
        "axis_map": {"I": ["IO", "II"], "J": ["JO", "JI"]},
        "idx_map": lambda i, j: (i // 4, j // 4, i % 4, j % 4),
        "inv_idx_map": lambda io, jo, ii, ji: (io * 4 + ii, jo * 4 + ji),
    }
    return st.FormatRewriteRule(**arguments | changes)


def ell_rule(name, width):
    return st.FormatRewriteRule(
        name,
        ell.specialize({ell.params[-1]: width}),
        ["A"],
        ["I", "J"],
        ["O", "I", "J"],
        {"I": ["O", "I"], "J": ["J"]},
        lambda i, j: (0, i, j),
        lambda o, i, j: (i, j),
    )


def blocks_of(A):
    """The blocks of an 11 by 7 matrix, and the arguments for their structure."""
    blocks = scipy.sparse.bsr_array(np.pad(A.toarray(), (0, 1)), blocksize=(4, 4))
    blocks.sort_indices()
    return blocks.data, {"indptr_4": blocks.indptr, "indices_4": blocks.indices, "n_4": 2}


def buckets_of(A):
    """The rules of two column parts by two buckets, and their arguments with weights of 1."""
    rows, columns, mask = st.column_part_hyb(*A.shape, A.indptr, A.indices, 2, [1, 2])
    rules, arguments = [], {}
    for part, bucket in np.ndindex(2, 2):
        ids, name = rows[part][bucket], f"{part}_{bucket}"
        rules.append(ell_rule(name, bucket + 1))
        own = {"indptr_i": np.array([0, ids.size], "int32"), "indices_i": ids, "m": 11, "n": 7}
        own |= {"indices_j": columns[part][bucket], "a": mask[part][bucket].astype("float32")}
        arguments |= {f"{key}_{name}": value for key, value in own.items()}
    return rules, arguments


def parameters(func):
    return [param.name for param in st.interpret(func).signature.params]


def test_names_and_the_order_of_parameters():
    func = st.format_decompose(SPMM, [bsr_rule(), ell_rule("e", 2)])
    added = ["A_4", "JO_4_indptr", "JO_4_indices", "m_4", "n_4", "nnz_4"]
    added += ["A_e", "I_e_indptr", "I_e_indices", "J_e_indices", "m_e", "n_e", "count_e"]
    assert parameters(func) == parameters(SPMM) + added
    sch = st.Schedule(func)
    for name in ("rewrite_A_4", "rewrite_A_e", "spmm_fill", "spmm_4", "spmm_e"):
        iteration = sch.get(sch.get_sparse_iteration(name))
        assert ("preprocess" in iteration.annotations) == name.startswith("rewrite")
    assert_structural_equal(st.script.from_source(func.script()), func)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_copies_as_preprocessing(stage, rng):
    A, x, y = matrix(rng, repeats=False), numbers(rng, 7, 3), garbage((11, 3))
    values, structure = blocks_of(A)
    module = st.format_decompose(tvm.IRModule.from_expr(SPMM), [bsr_rule()])
    module = st.lower_sparse_iter(module) if stage == 2 else module
    arguments = {"A": A, "X": x, "Y": y, "a_4": garbage(values.shape), **structure}
    st.build(st.transform.ExtractPreprocess()(module))(**arguments)
    assert_array_equal(arguments["a_4"], values)
    assert_array_equal(y, garbage(y.shape))
    arguments["a_4"] *= 2
    st.build(st.transform.RemovePreprocess()(module))(**arguments)
    assert_array_equal(y, 2 * A @ x)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_buckets_specialized_afterwards(target, rng):
    A, x, y = matrix(rng), numbers(rng, 7, 3), garbage((11, 3))
    A.data[:] = 1
    rules, arguments = buckets_of(A)
    func = st.format_decompose(SPMM, rules, include_format_rewrite_blks=False)
    sizes = {"rows": 11, "cols": 7, "feat": 3}
    sizes |= {key: arguments.pop(key) for key in list(arguments) if key[:2] in ("m_", "n_")}
    func = func.specialize({p: sizes[p.name] for p in func.params if p.name in sizes})
    st.build(func, target)(A=A, X=x, Y=y, **arguments)
    assert_array_equal(y, A @ x)


@pytest.mark.parametrize("make", [st.interpret, st.build])
@pytest.mark.parametrize("repeats", [False, True])
def test_a_written_buffer(make, repeats, rng):
    A, x, y = matrix(rng, repeats), numbers(rng, 11, 3), numbers(rng, 7, 3)
    values, structure = blocks_of(A)
    for rules, arguments in (([bsr_rule()], {"a_4": values, **structure}), buckets_of(A)):
        out = garbage(A.nnz)
        kernel = make(st.format_decompose(SDDMM, rules))
        kernel(a=out, indptr=A.indptr, indices=A.indices, X=x, Y=y, **arguments)
        assert_array_equal(out, (x @ y.T)[rows_of(A), A.indices])


def structures_of(A):
    """Blocks have one slot for repeated entries. Buckets have one for each, and padding."""
    values, structure = blocks_of(A)
    return [([bsr_rule()], {"a_4": garbage(values.shape), **structure}), buckets_of(A)]


def test_copies_keep_repeated_entries(executor, rng):
    A, x = matrix(rng), numbers(rng, 7, 3)
    for rules, arguments in structures_of(A):
        y = garbage((11, 3))
        own = {"a": A.data, "indptr": A.indptr, "indices": A.indices}
        executor(st.format_decompose(SPMM, rules))(X=x, Y=y, **own, **arguments)
        assert_array_equal(y, A @ x)


@pytest.mark.parametrize("executor", ["interpret", "cpu", "cuda-sim"], indirect=True)
def test_repeats_stay_apart_where_their_sum_would_not_do(executor, rng):
    func = kernel_of(
        """
with T.sp_iter([I, J, F], "SRS", "squares") as [i, j, f]:
    Y[i, f] += A[i, j] * A[i, j] * X[j, f]
with T.sp_iter([I, J], "SS", "scale") as [i, j]:
    B[i, j] += A[i, j] * X[j, 0]
""",
        A="IJ",
        B="IJ",
        X="CF",
        Y="IF",
    )
    A, x = matrix(rng), numbers(rng, 7, 3)
    squares = scipy.sparse.csr_array((A.data**2, A.indices, A.indptr), A.shape)
    for rules, arguments in structures_of(A)[: 2 if executor is st.interpret else 1]:
        y, b = np.ones((11, 3), "float32"), np.ones(A.nnz, "float32")
        executor(st.format_decompose(func, rules))(A=A, B=b, X=x, Y=y, **arguments)
        assert_array_equal(y, 1 + squares @ x)
        assert_array_equal(b, 1 + A.data * x[A.indices, 0])


@pytest.mark.parametrize("power", [1, 2])
def test_gradients_pass_through_the_copies(power, rng):
    A, x, dx = matrix(rng), numbers(rng, 7, 3), garbage((7, 3))
    func = product_of(f"Y[i, f] += {'A[i, j] * ' * power}X[j, f]")
    rules, arguments = structures_of(A)[0]
    func, y = st.format_decompose(func, rules), garbage((11, 3))
    st.interpret(func)(A=A, X=x, Y=y, **arguments)
    st.interpret(st.grad(func, ["X"], ["Y"]))(A=A, X=x, Y=y, dY=y.copy(), dX=dx, **arguments)
    A.data **= power
    assert_array_equal(dx, A.T @ y)


def test_several_buffers(rng):
    A, x, y = matrix(rng, repeats=False), numbers(rng, 7, 3), garbage((11, 3))
    func = product_of("Y[i, f] += (A[i, j] + B[i, j]) * X[j, f]", B="IJ")
    func = st.format_decompose(func, [bsr_rule(buffers_to_rewrite=["A", "B"])])
    values, structure = blocks_of(A)
    twins = {"A_4": garbage(values.shape), "B_4": garbage(values.shape)}
    st.interpret(func)(A=A, B=2 * A.data, X=x, Y=y, **twins, **structure)
    assert_array_equal(twins["B_4"], 2 * values)
    assert_array_equal(y, 3 * A @ x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "a b"}, "a rule's name must be"),
        ({"buffers_to_rewrite": "A"}, "buffers_to_rewrite must be a list"),
        ({"buffers_to_rewrite": ["W"]}, "has no sparse buffer W"),
        ({"buffers_to_rewrite": ["X"]}, r"X is not stored over \(I, J\)"),
        ({"axes_before_rewrite": ["I", "K"]}, "axis J must be in both"),
        (
            {"axes_before_rewrite": ["I", "K"], "axis_map": {"I": ["IO", "II"], "K": ["JO", "JI"]}},
            "has no axis K",
        ),
        ({"axes_after_rewrite": ["IO", "JO", "II", "KI"]}, "the format has no axis KI"),
        ({"axes_after_rewrite": ["JO", "IO", "II", "JI"]}, "must list IO before JO"),
        ({"axis_map": {"I": ["IO"], "J": ["JO", "JI"]}}, "axis II must be"),
        ({"axis_map": {"I": ["IO", "JI"], "J": ["JO", "II"]}}, "computes I from II"),
        ({"idx_map": lambda i: (i,)}, "idx_map must map 2 coordinates to 4"),
        ({"inv_idx_map": lambda io, jo, ii, ji: (io,)}, "inv_idx_map must give 2 integers"),
        ({"idx_map": lambda i, j: (i // 2, j // 4, i % 2, j % 4)}, "does not undo idx_map"),
        ({"new_format_desc": bsr.specialize({bsr.params[-1]: 2})}, "axis II has length 2"),
    ],
)
def test_refused_rules(changes, message):
    with pytest.raises(st.ProgramError, match=message):
        st.format_decompose(SPMM, [bsr_rule(**changes)])


def test_refused_lists_of_rules():
    with pytest.raises(st.ProgramError, match="_4 is taken"):
        st.format_decompose(SPMM, [bsr_rule(), bsr_rule()])
    with pytest.raises(st.ProgramError, match="takes a list of FormatRewriteRule"):
        st.format_decompose(SPMM, ["bsr"])
    with pytest.raises(st.ProgramError, match="stage"):
        st.format_decompose(st.lower_sparse_iter(SPMM), [bsr_rule()])
    func = product_of("Y[i, f] += A[i, j] * B[i, j]", B="IJ")
    with pytest.raises(st.ProgramError, match="the same buffers as rule '4'"):
        st.format_decompose(func, [bsr_rule(), bsr_rule(name="b", buffers_to_rewrite=["B"])])
