import ml_dtypes
import numpy as np
import pytest
import torch

from sparsetir import InputError, SparseTIRError
from sparsetir._tvm import nodes
from sparsetir.ir.program import decode
from sparsetir.ir.signature import free_sizes, signature_of
from sparsetir.runtime import Kernel
from sparsetir.runtime.executor import Executor
from sparsetir.script import tir as T
from tests.runtime.fakes import add_func, add_kernel, kernel_of, spmm_case, spmm_kernel

STYLES = {
    "position": lambda k, a, x, y: k(a.data, x, y, a.indptr, a.indices, 3, 4, 2, 5),
    "no sizes": lambda k, a, x, y: k(a.data, x, y, a.indptr, a.indices),
    "None": lambda k, a, x, y: k(a.data, x, y, a.indptr, a.indices, None, np.int64(4)),
    "flat": lambda k, a, x, y: k(a.data, x.ravel(), y.ravel(), a.indptr, a.indices),
    "handles": lambda k, a, x, y: k(w=a.data, x=x, y=y, indptr=a.indptr, indices=a.indices),
    "buffers": lambda k, a, x, y: k(a.data, Y=y, X=x, Nbr_indptr=a.indptr, Nbr_indices=a.indices),
    "matrix": lambda k, a, x, y: k(a, x, y),
}


@pytest.mark.parametrize("style", STYLES)
def test_every_way_to_call_gives_the_same_arguments(style):
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    STYLES[style](kernel, a, x, y)
    np.testing.assert_array_equal(y, a @ x)
    addresses = [array.ctypes.data for array in (a.data, x, y, a.indptr, a.indices)]
    assert kernel.executor.calls == [[*addresses, 3, 4, 2, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((4, 2))}, r"X \(parameter x\) has dtype float64, but expected float32"),
        ({"x": np.zeros((4, 2), ">f4")}, "X .* has dtype >f4"),
        ({"x": [[1.0]]}, "X .* must be an array .* list"),
        ({"x": np.zeros((4, 2, 1), "f")}, r"X .* \(4, 2, 1\), but expected \(cols, feat\) or"),
        ({"x": np.zeros((4, 3), "f")}, r"Y .* \(3, 2\), .* \(3, 3\), with feat = 3 from X"),
        ({"x": np.zeros(7, "f")}, r"X .* \(7,\), but expected \(cols \* feat,\), with feat = 2"),
        ({"x": torch.zeros(4, 2, device="meta")}, "X .* device meta, but expected cpu"),
        ({"w": np.zeros(4, "f")}, r"W .* \(4,\), but expected \(nnz,\) = \(5,\)"),
        ({"indptr": np.zeros(0, "int32")}, r"indptr.* \(0,\), but expected \(rows \+ 1,\)"),
        ({"indices": np.zeros(5, "int64")}, "indices.* int64, but expected int32"),
        ({"cols": 5}, r"X .* \(4, 2\), but expected \(cols, feat\), with cols = 5"),
        ({"cols": -1}, "cols is -1, .* 0..2147483647"),
        ({"cols": 2**31}, "cols is 2147483648, .* int32"),
        ({"cols": 4.0}, "cols must be an integer .* 4.0"),
        ({"x": None}, r"missing X \(parameter x\)"),
        ({"X": np.zeros((4, 2), "f")}, "X .* given twice"),
        ({"z": 1}, "no parameter 'z'; it takes w or W"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(change, message):
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    good = {"w": a.data, "x": x, "y": y, "indptr": a.indptr, "indices": a.indices}
    with pytest.raises(InputError, match=message):
        kernel(**good | change)
    assert not kernel.executor.calls


def test_too_many_arguments():
    with pytest.raises(InputError, match=r"takes 2 arguments .* but got 3"):
        add_kernel()(1, 2, 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "bool", "int8", "int64"])
@pytest.mark.parametrize("step", [1, 2])
def test_dtypes_of_numpy_and_torch(dtype, step):
    kernel = add_kernel(dtype)
    kind = getattr(ml_dtypes, dtype, dtype)
    y, tensor = np.zeros(4, kind)[::step], torch.zeros(4, dtype=getattr(torch, dtype))[::step]
    kernel(torch.ones_like(tensor), y)
    kernel(np.ones_like(y), tensor)
    assert y.astype(float).tolist() == tensor.double().tolist() == [1.0] * (4 // step)


@T.prim_func
def scalars(spare: T.handle, y: T.handle, scale: T.float32, shift: T.int8, on: T.bool):
    m, n = T.int32(), T.int32()
    Y = T.match_buffer(y, (m, 2 * n + 1), "float32")
    Y[0, 0] = T.Select(on, scale, T.cast(shift, "float32"))


def test_scalars_unused_handles_and_free_sizes():
    kernel, y = kernel_of(scalars), np.zeros((2, 7), "f")
    kernel(None, y, 2, -3, True)
    kernel(Y=y.ravel(), n=3, scale=np.float32(2), shift=torch.tensor(-3), on=np.True_)
    assert kernel.executor.calls == [[0, y.ctypes.data, 2.0, -3, True, 2, 3]] * 2
    assert [type(arg) for arg in kernel.executor.calls[1][2:5]] == [float, int, bool]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shift": 128}, "shift is 128, .* -128..127"),
        ({"scale": "1"}, "scale must be a number"),
        ({"on": 2}, "on must be True or False"),
        ({"scale": None}, "missing scale$"),
        ({"Y": np.zeros(14, "f")}, "missing m, n, which the shapes"),
        ({"Y": np.zeros((2, 6), "f")}, r"expected \(m, 2 \* n \+ 1\)"),
    ],
)
def test_wrong_scalars(change, message):
    kernel = kernel_of(scalars)
    good = {"Y": np.zeros((2, 7), "f"), "scale": 1.0, "shift": 0, "on": False}
    kernel(**good)
    with pytest.raises(InputError, match=message):
        kernel(**good | change)


def test_an_empty_problem_runs():
    kernel, empty = spmm_kernel(), np.zeros((0, 0), "f")
    kernel(torch.zeros(0), empty, empty, np.int32([0]), np.int32([]))
    assert kernel.executor.calls[0][5:] == [0, 0, 0, 0]


def test_sizes_past_32_bits(tmp_path):
    count = 2**31 + 8
    # Sparse files, which take no memory until they are touched.
    x, y = (np.memmap(tmp_path / name, "int8", "w+", shape=count) for name in "xy")
    kernel = kernel_of(add_func("int8"))
    kernel(x, y)
    assert kernel.executor.calls == [[x.ctypes.data, y.ctypes.data, count]]
    with pytest.raises(InputError, match="shares memory"):
        kernel(x[-9:], x[-10:-1])


def test_limits():
    program = decode(add_func())
    limits = [(free_sizes(program)[0] * 4, 12, "too much shared memory")]
    kernel = Kernel(signature_of(program, limits=limits), add_kernel().executor)
    kernel(np.ones(3, "f"), np.ones(3, "f"))
    with pytest.raises(InputError, match=r"too much shared memory: n \* 4 = 16, .* is 12"):
        kernel(np.ones(4, "f"), np.ones(4, "f"))


def test_the_sizes_of_an_axis_neither_wrap_nor_fall_below_zero():
    @T.prim_func
    def padded(n: T.int32):
        I = T.dense_fixed(n * 2 - 4)
        T.evaluate(0)

    with pytest.raises(InputError, match=r"axis I has a negative size: .* = -2"):
        kernel_of(padded)(1)
    with pytest.raises(InputError, match="axis I does not fit int32"):
        kernel_of(padded)(2**31 - 1)


class Measuring(Executor):
    target, source, wants_regions = "measuring", "the source", True

    def run(self, args, regions):
        self.args, self.regions = args, regions

    def profile(self, args, regions):
        return [region.name for region in regions]


def test_regions_workspaces_and_profile():
    program = decode(add_func())
    scratch = nodes.new_buffer("scratch", (free_sizes(program)[0], 5), "float64")
    kernel = Kernel(signature_of(program, [scratch]), Measuring())
    x, y = np.ones(3, "f"), np.ones(3, "f")
    for _ in range(2):
        kernel(x, y)
        *given, workspace = kernel.executor.args
        assert given == [x.ctypes.data, y.ctypes.data, 3] and workspace % 64 == 0
        assert kernel.executor.regions == [
            ("X", x.ctypes.data, 12, 4, False, True),
            ("Y", y.ctypes.data, 12, 4, True, True),
            (scratch.name, workspace, 120, 8, True, False),
        ]
    assert kernel.bind(x).profile(y) == ["X", "Y", scratch.name]
    assert kernel.source == "the source"


def test_a_target_without_reports_says_so():
    with pytest.raises(SparseTIRError, match="'fake' has no resources"):
        add_kernel().resources()
    with pytest.raises(SparseTIRError, match="'fake' has no profile"):
        add_kernel().profile(np.ones(1, "f"), np.ones(1, "f"))
