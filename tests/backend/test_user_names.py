"""A user's names reach generated source only as harmless text."""

import re

import numpy as np
import pytest
from tvm import IRModule
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir import runtime
from sparsetir._toolchain.nvcc import assembler_report
from sparsetir._tvm.identifiers import with_names
from sparsetir.script import from_source

SOURCE = """
@T.prim_func
def fn(w: T.handle, x: T.handle, y: T.handle, indptr: T.handle, indices: T.handle,
       rows: T.int32, cols: T.int32, nnz: T.int32, scale: T.float32):
    Row = T.dense_fixed(rows)
    Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), "int32")
    Col = T.dense_fixed(cols)
    W = T.match_sparse_buffer(w, (Row, Nbr), "float32")
    X = T.match_sparse_buffer(x, (Col,), "float32")
    Y = T.match_sparse_buffer(y, (Row,), "float32")
    Tmp = T.alloc_sparse_buffer((Row, Nbr), "float32")
    with T.sp_iter([T.fuse(Row, Nbr)], "SS", "first") as [i, j]:
        Tmp[i, j] = T.max(T.exp(W[i, j]) * scale, X[j])
    with T.sp_iter([Row, Nbr], "SR", "second") as [i, j]:
        with T.init():
            Y[i] = 0.0
        Y[i] += Tmp[i, j]
"""
PROSE = '../é"\n*/ \\ $(x) 字'
# Keywords, macros, CUDA's own names, names that the compiler makes up, and other scripts.
NAMES = {
    **{"rows": "int", "cols": "threadIdx", "nnz": "NULL", "scale": "expf", "j": "linux"},
    **{"W": "Nbr_indptr", "X": "mid_0", "Y": "args", "Tmp": "__shared__", "x": "self"},
    **{"i": "Δ", "Row": "行", "y": "résultat", "first": repr(PROSE)[1:-1].replace('"', '\\"')},
}


def written_with(names):
    return from_source(re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), SOURCE))


@pytest.fixture(scope="module")
def func():
    return written_with(NAMES).with_attr("global_symbol", PROSE)


def check(kernel):
    w, x, y = np.float32([0, 1, 2, 3]), np.float32([4, 1, 2]), np.full(3, np.nan, "float32")
    indices = np.int32([0, 1, 2, 1])
    kernel(w, x, y, np.int32([0, 3, 3, 4]), indices, 3, 3, 4, 0.5)
    terms = np.maximum(np.exp(w) * 0.5, x[indices])
    np.testing.assert_allclose(y, [terms[:3].sum(), 0, terms[3]], rtol=1e-6)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_names_change_no_number(func, target):
    # Only code that builds IR by hand can give a variable a name that is no identifier.
    lowered = st.lower_sparse_buffer(st.lower_sparse_iter(func))
    prose = {"Δ": PROSE, "int": f"1{PROSE}", "low": f"2{PROSE}"}
    renamed = with_names(lowered, lambda var: prose.get(var.name, var.name))
    kernel = st.build(renamed, target)
    check(kernel)
    assert kernel.source.isascii() and "$(x)" not in kernel.source


def test_names_survive_an_export(func, tmp_path):
    st.build(func).export(tmp_path / "kernel")
    assert [path.name for path in tmp_path.iterdir()] == ["kernel"]
    check(runtime.load(tmp_path / "kernel"))


def test_nvcc_takes_the_kernels_and_their_launcher(func):
    assert "registers" in assembler_report(st.build(func, "cuda-sim").source, "sm_90")


def test_names_survive_printing(func):
    unicode = written_with({"W": "Σ", "Nbr": "列", "scale": "α", "rows": "ñ", "fn": "é"})  # noqa: RUF001
    for original in (func, unicode, IRModule({"é": unicode})):
        positions = st.lower_sparse_iter(original)
        for stage in (original, positions, st.lower_sparse_buffer(positions)):
            assert_structural_equal(from_source(stage.script()), stage)
    assert from_source(unicode.script()).params[5].name == "ñ"
