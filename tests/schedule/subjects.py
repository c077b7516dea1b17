"""Functions to schedule, each with its answer, and the checks that the tests share."""

import numpy as np
import pytest
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source
from tests.kernels import CASES, Case, garbage
from tests.kernels.snippets import function
from tests.kernels.structures import csr_arguments, pattern, values

SPMM, TRANSPOSED, ELL = (CASES[f"spmm_{name}"] for name in ("csr", "transposed", "ell"))
SDDMM, FUSED_SDDMM = CASES["sddmm"], CASES["sddmm_fused"]


def lowered(case):
    is_sparse = st.ir.sparse_iterations(case.func)
    return st.Schedule(st.lower_sparse_iter(case.func) if is_sparse else case.func)


def check(sch, case, target="cpu"):
    """The scheduled function parses back, and gives the case's answer."""
    func = sch.mod["main"]
    assert_structural_equal(from_source(func.script()), func)
    kernel = st.build(func, target)
    case.check(kernel, np.random.default_rng(0))
    return kernel


def refuse(sch, reason, primitive, *args):
    """The step is refused for ``reason``, and changes nothing."""
    before, trace = sch.mod, str(sch.trace)
    with pytest.raises(st.ScheduleError, match=reason):
        getattr(sch, primitive)(*args)
    assert_structural_equal(sch.mod, before)
    assert str(sch.trace) == trace


def extents(sch, block):
    return [str(sch.get(loop).extent) for loop in sch.get_loops(block)]


def names(sch, blocks):
    return [sch.get(block).name_hint for block in blocks]


def nest(name, sizes, body, init=None):
    """A block over ``i``, ``j`` and ``k``. With ``init``, the last of them is a reduction."""
    own, kinds = "ijk"[: len(sizes)], "S" * (len(sizes) - 1) + ("R" if init else "S")
    loops = ", ".join(f"{var}0" for var in own)
    lines = [f"for {loops} in T.grid({', '.join(map(str, sizes))}):", f' with T.sblock("{name}"):']
    lines += [f'  {", ".join(own)} = T.axis.remap("{kinds}", [{loops}])']
    lines += ["  with T.init():", f"   {init}"] if init else []
    return "\n".join([*lines, f"  {body}"])


def dense(shapes, temporaries, nests, answer):
    """``answer`` takes the inputs by name, and gives the outputs."""
    lines = [f"{name.upper()} = T.match_buffer({name}, {shape})" for name, shape in shapes.items()]
    lines += [f"{name} = T.alloc_buffer({shape})" for name, shape in temporaries.items()]

    def make(rng):
        arguments = {name: values(rng, *shape) for name, shape in shapes.items()}
        # A function without sparse buffers names its parameters after the buffers.
        both = arguments, answer(**arguments)
        return [{name.upper(): array for name, array in arrays.items()} for arrays in both]

    return Case(function(", ".join(shapes), *lines, *nests), make)


CHAIN = dense(
    {"a": (8, 6), "c": (8, 6)},
    {"B": (8, 6)},
    [nest("double", (8, 6), "B[i, j] = A[i, j] * 2"), nest("add", (8, 6), "C[i, j] = B[i, j] + 1")],
    lambda a, c: {"c": a * 2 + 1},
)
TWINS = dense(
    {"a": (8, 6), "b": (8, 6), "c": (8, 6)},
    {},
    [nest("double", (8, 6), "B[i, j] = A[i, j] * 2"), nest("add", (8, 6), "C[i, j] = A[i, j] + 1")],
    lambda a, b, c: {"b": a * 2, "c": a + 1},
)
MATMUL = dense(
    {"a": (8, 6), "b": (6, 4), "bias": (8, 4), "d": (8, 4)},
    {"C": (8, 4)},
    [
        nest("product", (8, 4, 6), "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0"),
        nest("bias", (8, 4), "D[i, j] = C[i, j] + BIAS[i, j]"),
    ],
    lambda a, b, bias, d: {"d": a @ b + bias},
)
STENCIL = dense(
    {"a": (14,), "c": (12,)},
    {"B": (14,)},
    [
        nest("double", (14,), "B[i] = A[i] * 2"),
        nest("window", (12,), "C[i] = B[i] + B[i + 1] + B[i + 2]"),
    ],
    lambda a, c: {"c": 2 * (a[:-2] + a[1:-1] + a[2:])},
)
PADDING = dense(
    {"a": (8,), "b": (12,)},
    {},
    [nest("pad", (12,), "B[i] = T.if_then_else(2 <= i and i < 10, A[i - 2], T.float32(0))")],
    lambda a, b: {"b": np.pad(a, 2)},
)
IN_PLACE = dense({"a": (8,)}, {}, [nest("scale", (8,), "A[i] = A[i] * 3")], lambda a: {"a": a * 3})
REPEAT = dense(
    {"a": (4, 3), "b": (8, 6)},
    {},
    [nest("repeat", (8, 6), "B[i, j] = A[i // 2, j // 2]")],
    lambda a, b: {"b": a.repeat(2, 0).repeat(2, 1)},
)

CSR = """
I = T.dense_fixed(rows)
J = T.sparse_variable(I, (cols, nnz), (indptr, indices))
Col = T.dense_fixed(cols)
F = T.dense_fixed(7)
W = T.match_sparse_buffer(w, (I, J))
"""
CSR_PARAMETERS = "w, indptr, indices, rows: T.int32, cols: T.int32, nnz: T.int32"


def _rectified(rng):
    mask = pattern(rng, 11, 9)
    a, x = values(rng, 11, 9) * mask, values(rng, 9, 7)
    arguments = {"w": a[mask], "x": x, "y": garbage((11, 7)), **csr_arguments(mask)}
    return arguments, {"y": np.maximum(a @ x + 1, 0)}


SPMM_RELU = Case(
    function(
        f"x, y, {CSR_PARAMETERS}",
        CSR,
        """
        X = T.match_sparse_buffer(x, (Col, F))
        Y = T.match_sparse_buffer(y, (I, F))
        Sum = T.alloc_sparse_buffer((I, F))
        with T.sp_iter([I, F, J], "SSR", "spmm") as [i, f, j]:
            with T.init():
                Sum[i, f] = 0.0
            Sum[i, f] += W[i, j] * X[j, f]
        with T.sp_iter([I, F], "SS", "relu") as [i, f]:
            Y[i, f] = T.max(Sum[i, f] + 1, 0)
        """,
    ),
    _rectified,
)
