"""The nodes of a sparse kernel, and functions that list them."""

from tvm import IRModule
from tvm.tirx import PrimFunc

from sparsetir.ir import program as _program
from sparsetir.ir.axis import Axis
from sparsetir.ir.buffer import SparseBuffer
from sparsetir.ir.iteration import SparseIteration, SpIterVar

__all__ = [
    "Axis",
    "SpIterVar",
    "SparseBuffer",
    "SparseIteration",
    "axes",
    "sparse_buffers",
    "sparse_iterations",
]


def axes(func: PrimFunc | IRModule) -> dict[str, Axis]:
    """The function's axes, by name."""
    return dict(_program.decode(_program.only_function(func, "axes")).axes)


def sparse_buffers(func: PrimFunc | IRModule) -> dict[str, SparseBuffer]:
    """The function's sparse buffers, by name."""
    buffers = _program.decode(_program.only_function(func, "sparse_buffers")).buffers
    return {buffer.name: buffer for buffer in buffers.values()}


def sparse_iterations(func: PrimFunc | IRModule) -> list[SparseIteration]:
    """The function's iterations in the order written, nested ones included."""
    return list(_program.decode(_program.only_function(func, "sparse_iterations")).iterations())
