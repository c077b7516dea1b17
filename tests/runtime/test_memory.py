"""Layouts, aliasing and kinds of array."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import tvm_ffi

from sparsetir import InputError
from sparsetir.runtime import arrays
from tests.runtime.fakes import add_kernel, spmm_case, spmm_kernel


def unaligned(values, by=1):
    raw = arrays.aligned((4 * len(values) + by,), np.dtype("uint8"))
    array = raw[by:].view("float32")
    array[:] = values
    return array


def read_only(array):
    array.flags.writeable = False
    return array


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


ONES = {
    "strided": lambda: np.ones(6, "f")[::2],
    "reversed": lambda: np.ones(3, "f")[::-1],
    "unaligned": lambda: unaligned([1, 1, 1]),
    "strided tensor": lambda: torch.ones(6)[::2],
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "strided parameter": lambda: torch.ones(6, requires_grad=True)[::2],
    "negated tensor": lambda: torch._neg_view(-torch.ones(3)),
    "inference tensor": torch.inference_mode()(lambda: torch.ones(3)),
    "strided inference tensor": torch.inference_mode()(lambda: torch.ones(6)[::2]),
    "dlpack": lambda: Foreign(np.ones(6, "f")[::2]),
    "old dlpack": lambda: OldForeign(np.ones(6, "f")[::2]),
}
READ_ONLY_ONES = {
    "read-only": lambda: read_only(np.ones(3, "f")),
    "read-only dlpack": lambda: Foreign(read_only(np.ones(3, "f"))),
    "broadcast": lambda: np.broadcast_to(np.float32(1), 3),
    "expanded": lambda: torch.ones(1).expand(3),
}


def warm_add_kernel():
    """It has seen plain arguments of the same shapes, so its shortcuts are tested too."""
    kernel = add_kernel()
    for x in (np.ones(3, "f"), torch.ones(3)):
        for y in (np.ones(3, "f"), torch.ones(3)):
            kernel(x, y)
    return kernel


@pytest.mark.parametrize("kind", ONES | READ_ONLY_ONES)
def test_any_input_works(kind):
    kernel, y = warm_add_kernel(), np.float32([1, 2, 3])
    for _ in range(2):
        kernel((ONES | READ_ONLY_ONES)[kind](), y)
    assert y.tolist() == [3, 4, 5]
    assert all(args[0] % 4 == 0 for args in kernel.executor.calls)


@pytest.mark.parametrize("kind", ONES)
def test_any_writable_output_works(kind):
    kernel, y = warm_add_kernel(), ONES[kind]()
    for _ in range(2):
        kernel(np.float32([1, 2, 3]), y)
    assert getattr(y, "array", y).tolist() == [3, 5, 7]


@pytest.mark.parametrize("kind", READ_ONLY_ONES)
def test_an_output_that_cannot_be_written_is_refused(kind):
    with pytest.raises(InputError, match=r"Y.* is an output.* (read-only|elements share memory)"):
        warm_add_kernel()(np.ones(3, "f"), READ_ONLY_ONES[kind]())


def test_column_major_arrays():
    a, x, y = spmm_case()
    y = np.asfortranarray(y)
    spmm_kernel()(a, torch.tensor(x.T.copy()).T, y)
    np.testing.assert_array_equal(y, a @ x)


def test_bfloat16_by_dlpack():
    y = torch.ones(6, dtype=torch.bfloat16)
    add_kernel("bfloat16")(Foreign(torch.ones(3, dtype=torch.bfloat16)), Foreign(y[::2]))
    assert y.tolist() == [2, 1] * 3


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_the_alignment_that_the_code_assumes(wrap):
    kernel = add_kernel(alignments={"X": 16, "Y": 256})
    first = arrays.aligned((2, 64), np.dtype("f"), 256)
    first[:] = 0
    kernel(wrap(first[0, :2]), wrap(first[1, :2]))
    y = unaligned([1, 2], by=4)
    kernel(wrap(unaligned([3, 4], by=4)), wrap(y))
    assert y.tolist() == [4, 6]
    assert all(x % 16 == y % 256 == 0 for x, y, _ in kernel.executor.calls)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_an_output_must_not_overlap_another_argument(wrap):
    kernel, memory = warm_add_kernel(), np.ones(8, "f")
    kernel(memory[:3], wrap(memory[3:6]))
    kernel(memory[3:6], wrap(memory[:3]))
    kernel(memory[0:6:2], wrap(memory[1:7:2]))
    before = memory.copy()
    for x, y in np.s_[:3, :3], np.s_[:3, 2:5], np.s_[2:5, :3], np.s_[0:6:2, 2:8:2]:
        with pytest.raises(InputError, match=r"Y.* is an output, but shares memory with X"):
            kernel(memory[x], wrap(memory[y]))
    np.testing.assert_array_equal(memory, before)


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = torch.ones(3)
    x.untyped_storage().resize_(0)
    with pytest.raises(InputError, match=r"X.* cannot be read"):
        warm_add_kernel()(x, np.ones(3, "f"))


@pytest.mark.parametrize("make", [add_kernel, warm_add_kernel])
def test_autograd_notices_that_a_saved_tensor_was_written(make):
    weight, y = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * y).sum()
    make()(torch.ones(3), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
@pytest.mark.parametrize("shape", [(3, 5), (0, 2), ()])
def test_empty_is_of_the_kind_that_came_in(dtype, shape):
    array = arrays.empty(shape, dtype, np.ones(1))
    assert (type(array), array.shape, str(array.dtype)) == (np.ndarray, shape, dtype)
    assert array.ctypes.data % 64 == 0 or array.size == 0
    for like in (torch.ones(1), tvm_ffi.from_dlpack(np.ones(1))):
        made = arrays.empty(shape, dtype, like)
        assert type(made) is type(like) and tuple(made.shape) == shape
        assert str(made.dtype).endswith(dtype) and (made.data_ptr() % 64 == 0 or 0 in shape)


def test_empty_falls_back_to_numpy():
    assert type(arrays.empty((2,), "int8", Foreign(np.ones(1)))) is np.ndarray


def test_the_runtime_imports_no_other_framework():
    probe = "import sys, sparsetir.runtime; print({'tvm', 'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"
