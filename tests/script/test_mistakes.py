"""A mistake in a kernel gives the file, the line, a caret and the cause."""

import re
import runpy

import pytest

from sparsetir import ProgramError
from sparsetir.script import from_source
from sparsetir.script import tir as T
from tests.kernels.snippets import source

DECLARATIONS = """
I = T.dense_fixed(n)
J = T.sparse_variable(I, (n, 9), (indptr, indices))
K = T.dense_fixed(4)
A = T.match_sparse_buffer(a, (I, J))
Y = T.match_sparse_buffer(y, (I,))
"""
ROWS = 'with T.sp_iter([I, J], "SR") as [i, j]:\n    '
INIT = "with T.init():\n        Y[i] = 0.0\n    "
UPDATE = "Y[i] += A[i, j]"


def iteration(head):
    return f"with {head}:\n    T.evaluate(0)"


# The caret must point between « and ».
MISTAKES = {
    "too few names": (iteration('T.sp_iter([I, J], "SR") as «[i]»'), "1 names, but .* 2 axes"),
    "too many names": (iteration('T.iter([I], "S") as «[i, j]»'), "2 names, but .* 1 axes"),
    "one name for a fusion": (
        iteration('T.sp_iter([T.fuse(I, J)], "SS") as «[ij]»'),
        "fused ones included",
    ),
    "no list of names": (iteration('T.sp_iter([I], "S") as «i»'), "in a list"),
    "too few letters": (iteration('«T.sp_iter([I, J], "S")» as [i, j]'), "1 letters, but"),
    "too many letters": (iteration('«T.iter([I], "SR")» as [i]'), "2 letters, but"),
    "another letter": (iteration('«T.sp_iter([I, J], "SX")» as [i, j]'), "the letter 'X'"),
    "child first": (iteration('«T.sp_iter([J, I], "SS")» as [j, i]'), "before its parent I"),
    "child alone": (iteration('«T.sp_iter([J], "S")» as [j]'), "J comes before its parent I"),
    "child first in a buffer": ("B = «T.alloc_sparse_buffer((J, I))»", "after its parent I"),
    "fusion of strangers": (
        iteration('«T.sp_iter([T.fuse(I, K)], "SS")» as [i, k]'),
        "K is not a child of I",
    ),
    "attach of a root": (iteration('T.sp_iter([I, «T.attach(K, I)»], "SS") as [i, k]'), "K is not"),
    "not an axis": (iteration('«T.sp_iter([n], "S")» as [i]'), "expected an axis"),
    "too few indices": (ROWS + "Y[i] += «A[i]»", r"A has 2 axes \(I, J\), but is given 1"),
    "too many indices": (ROWS + "«Y[i, j]» = 0.0", r"Y has 1 axes \(I\), but is given 2"),
    "repeated attribute": (
        ROWS + 'T.sp_iter_attr({"a": 1})\n    «T.iter_attr({"b": 1})»\n    ' + UPDATE,
        "is repeated",
    ),
    "attribute outside": ('«T.sp_iter_attr({"a": 1})»', "directly inside T.sp_iter"),
    "attribute under an if": (
        ROWS + 'if i > 0:\n        «T.iter_attr({"a": 1})»\n    ' + UPDATE,
        "directly inside T.sp_iter",
    ),
    "repeated init": (ROWS + INIT + iteration("«T.init()»").replace("\n", "\n    "), "is repeated"),
    "init outside": (iteration("«T.init()»"), "directly inside T.sp_iter"),
    "init after an update": (
        ROWS + UPDATE + "\n    with «T.init()»:\n        Y[i] = 0.0",
        "must come first",
    ),
    "reduction variable in an init": (
        'with T.sp_iter([I, K], "SR") as [i, k]:\n    with T.init():\n        Y[i] = «k»\n    '
        "Y[i] += 1.0",
        "cannot use k",
    ),
    "axis never assigned": ("«T.dense_fixed(3)»", "axis has no name"),
    "axis written in place": (
        iteration('«T.sp_iter([T.dense_fixed(3)], "S")» as [i]'),
        "axis has no name",
    ),
    "axis inside an iteration": (ROWS + "L = «T.dense_fixed(3)»\n    " + UPDATE, "top level"),
    "negative length": ("L = «T.dense_fixed(-1)»", "must not be negative"),
    "float idtype": ('L = «T.dense_fixed(3, "float32")»', "idtype must be one of"),
    "parameter matched twice": ("B = «T.match_sparse_buffer(a, (I,))»", "a is matched twice"),
}


def kernel(body):
    return source("a, y, indptr, indices, n: T.int32", DECLARATIONS, body)


@pytest.mark.parametrize(("body", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_mistake(body, cause, tmp_path):
    marked = "from sparsetir.script import tir as T\n\n" + kernel(body)
    text, path = re.sub("[«»]", "", marked), tmp_path / "mistaken.py"
    path.write_text(text)
    with pytest.raises(ProgramError, match=cause) as caught:
        runpy.run_path(str(path))

    number, line = next((n, x) for n, x in enumerate(marked.splitlines(), 1) if "«" in x)
    report, plain = str(caught.value).splitlines(), text.splitlines()[number - 1]
    assert f"{path}:{number}:" in str(caught.value)
    shown, carets = next(report[k : k + 2] for k, x in enumerate(report) if x.endswith(plain))
    first, last = (end - (len(shown) - len(plain)) for end in re.search(r"\^+", carets).span())
    assert line.index("«") <= first < last < line.index("»")


def test_a_mistake_in_text_gives_its_line():
    with pytest.raises(ProgramError, match=r"(?s)the letter 'Q'.*<str>:8:.*\^"):
        from_source(kernel(iteration('T.sp_iter([I], "Q") as [i]')))


def test_a_syntax_error_in_text_gives_its_line():
    with pytest.raises(ProgramError, match=r"(?s)<str>:8:.*\^"):
        from_source(kernel("Y[0] = = 1"))


def test_an_index_array_cannot_be_written():
    body = 'P = T.match_sparse_buffer(indptr, (I,), "int32", extra_storage=1)\nP[0] = 1'
    with pytest.raises(ProgramError, match="P is the indptr of J; it cannot be written"):
        from_source(kernel(body))


def test_a_construct_outside_a_kernel():
    with pytest.raises(ProgramError, match="only in a function under"):
        T.dense_fixed(3)
