"""A sparse matrix times a dense one."""

import functools
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.formats._entries import entries_of
from sparsetir.ops._options import Options, cast_values, choice, count, dtype_name, width_of
from sparsetir.ops._plan import Plan, require_shape
from sparsetir.ops._programs import gather
from sparsetir.ops._spmm import csr, program
from sparsetir.runtime import Kernel, arrays

REDUCERS = ("sum", "mean", "max", "min")


class SpMM(Plan):
    """``A @ X``, for ``X`` with ``feat`` columns.

    ``reduce`` joins the products of a row by "sum", "mean", "max" or "min". An empty row gives 0.
    """

    def __init__(
        self,
        A: Any,
        feat: int,
        reduce: str = "sum",
        format: str = "auto",
        *,
        dtype: Any = "float32",
        target: str = "cpu",
        deterministic: bool = False,
        arch: str | None = None,
    ) -> None:
        super().__init__(dtype, target, deterministic, arch)
        self.feat, self.reduce = count(feat, "feat"), choice(reduce, REDUCERS, "reduce")
        choice(format, ("auto", "csr"), "format")
        entries, values = entries_of(A)
        self.shape, self.nnz, self._entries = entries.shape, entries.nnz, entries
        values = entries.in_row_order(cast_values(values, self.dtype, "A"))
        self._values = arrays.frozen(values)
        self._define("spmm", _over_csr, self.feat, self.reduce, self._options, entries.idtype)
        self._define("gather", gather, self.dtype, entries.idtype)
        self._kernel("spmm")

    @property
    def program(self) -> PrimFunc:
        """The operator at stage I."""
        return _program(self.feat, self.reduce, self._options, self._entries.idtype)

    def __call__(self, X: Any, values: Any = None, out: Any = None) -> Any:
        """``values`` stands in for those of ``A``, in the order in which it stores its entries."""
        if out is None:
            out = arrays.empty(
                (self.shape[0], *X.shape[1:2]) if hasattr(X, "shape") else (), self.dtype, X
            )
        if values is None:
            self._with_values(X, out)
        else:
            require_shape(values, (self.nnz,), "values")
            self._with_structure(self._in_row_order(values), X, out)
        return out

    @functools.cached_property
    def _with_structure(self) -> Kernel:
        entries, (rows, cols) = self._entries, self.shape
        sizes = {"rows": rows, "cols": cols, "nnz": entries.nnz}
        return self._kernel("spmm").bind(indptr=entries.indptr, indices=entries.indices, **sizes)

    @functools.cached_property
    def _with_values(self) -> Kernel:
        return self._with_structure.bind(A=self._values)

    @functools.cached_property
    def _gather(self) -> Kernel:
        return self._kernel("gather").bind(Source=self._entries.order, nnz=self.nnz)

    def _in_row_order(self, values: Any) -> Any:
        if self._entries.order is None:
            return values
        ordered = arrays.empty((self.nnz,), self.dtype, values)
        self._gather(values, ordered)
        return ordered


def _program(feat: int, reduce: str, options: Options, idtype: str) -> PrimFunc:
    return program.spmm(feat, reduce, options.dtype, options.accumulator, idtype)


def _over_csr(feat: int, reduce: str, options: Options, idtype: str) -> PrimFunc:
    return csr.schedule(_program(feat, reduce, options, idtype), feat, options)


def spmm(A: Any, X: Any, reduce: str = "sum", **options: Any) -> Any:
    """Plans ``SpMM`` for the width and type of ``X``, and calls it."""
    feat = width_of(X, "X")
    return SpMM(A, feat, reduce, **{"dtype": dtype_name(X.dtype), **options})(X)
