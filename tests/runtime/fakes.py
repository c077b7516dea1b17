"""Kernels with executors in NumPy, so that the runtime is tested without a compiler."""

import ctypes

import numpy as np
import scipy.sparse

from sparsetir.ir.program import decode
from sparsetir.ir.signature import signature_of
from sparsetir.runtime import Kernel
from sparsetir.runtime.arrays import numpy_dtype
from sparsetir.runtime.executor import Executor
from sparsetir.script import tir as T


def array_at(address, count, dtype):
    dtype = numpy_dtype(dtype)
    if count == 0:
        return np.empty(0, dtype)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


class Recorder(Executor):
    """Keeps the arguments of each run, and passes them to ``body``."""

    target = "fake"

    def __init__(self, body=None):
        self.body, self.calls = body, []

    def run(self, args):
        self.calls.append(args)
        if self.body:
            self.body(*args)


def kernel_of(func, body=None, **options):
    return Kernel(signature_of(decode(func), **options), Recorder(body))


def spmm_func(idtype="int32"):
    @T.prim_func
    def spmm(
        w: T.handle,
        x: T.handle,
        y: T.handle,
        indptr: T.handle,
        indices: T.handle,
        rows: T.int32,
        cols: T.int32,
        feat: T.int32,
        nnz: T.int32,
    ):
        Row = T.dense_fixed(rows)
        Nbr = T.sparse_variable(Row, (cols, nnz), (indptr, indices), idtype)
        Col = T.dense_fixed(cols)
        Feat = T.dense_fixed(feat)
        W = T.match_sparse_buffer(w, (Row, Nbr), "float32")
        X = T.match_sparse_buffer(x, (Col, Feat), "float32")
        Y = T.match_sparse_buffer(y, (Row, Feat), "float32")
        with T.sp_iter([Row, Nbr, Feat], "SRS", "spmm") as [i, j, f]:
            with T.init():
                Y[i, f] = 0.0
            Y[i, f] += W[i, j] * X[j, f]

    return spmm


def spmm_kernel(idtype="int32", **options):
    def body(w, x, y, indptr, indices, rows, cols, feat, nnz, *workspaces):
        owners = np.repeat(np.arange(rows), np.diff(array_at(indptr, rows + 1, idtype)))
        gathered = array_at(x, cols * feat, "float32").reshape(cols, feat)
        gathered = gathered[array_at(indices, nnz, idtype)]
        out = array_at(y, rows * feat, "float32").reshape(rows, feat)
        out[:] = 0
        np.add.at(out, owners, array_at(w, nnz, "float32")[:, None] * gathered)

    return kernel_of(spmm_func(idtype), body, **options)


def spmm_case(feat=2):
    """A 3 x 4 matrix with an empty row, its dense operand, and an output full of garbage."""
    matrix = scipy.sparse.csr_array(np.float32([[0, 1, 0, 2], [0, 0, 0, 0], [3, 4, 5, 0]]))
    x = np.arange(4 * feat, dtype="float32").reshape(4, feat)
    return matrix, x, np.full((3, feat), -7, "float32")


def add_func(dtype="float32"):
    @T.prim_func
    def add(x: T.handle, y: T.handle):
        n = T.int64()
        X = T.match_buffer(x, (n,), dtype)
        Y = T.match_buffer(y, (n,), dtype)
        for i in range(n):
            Y[i] = Y[i] + X[i]

    return add


def add_kernel(dtype="float32", **options):
    """``Y += X``, which reads its output."""

    def body(x, y, n):
        array_at(y, n, dtype)[:] += array_at(x, n, dtype)

    return kernel_of(add_func(dtype), body, **options)
