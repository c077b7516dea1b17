"""A sparse matrix times a dense one."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from sparsetir.errors import InputError
from sparsetir.ops import _programs
from sparsetir.ops._options import choice, count, dtype_name, width_of
from sparsetir.ops._plan import Common, Plan, renamed, require_shape
from sparsetir.ops._spmm.csr import panel_for
from sparsetir.ops._spmm.kernels import Settings, scheduled
from sparsetir.ops._storage import stored
from sparsetir.ops._values import SlotValues, gather_idtype
from sparsetir.runtime import Kernel

REDUCERS = ("sum", "mean", "max", "min")
FORMATS = ("csr", "hyb", "bsr", "dbsr", "srbcrs")


class SpMM(Plan):
    """``A @ X``, for ``X`` with ``feat`` columns. ``A`` may be an object of ``sparsetir.formats``.

    ``reduce`` joins the products of a row by "sum", "mean", "max" or "min". An empty row gives 0.
    """

    operator = "spmm"
    _inputs, _optional_inputs = ("X", "values"), 1

    def __init__(
        self,
        A: Any,
        feat: int,
        reduce: str = "sum",
        format: str = "auto",
        **options: Unpack[Common],
    ) -> None:
        super().__init__(**options)
        self.feat, self.reduce = count(feat, "feat"), choice(reduce, REDUCERS, "reduce")
        matrix, storage = stored(A, format, FORMATS, self._options, reduce in ("sum", "mean"))
        self._matrix, self.format = matrix._as(self.dtype), storage.name
        self.shape, self.nnz = matrix.shape, matrix.nnz
        is_csr = storage.name == "csr"
        panel = panel_for(self.shape[1], self.nnz, self.feat, self._options) if is_csr else 0
        self._settings = Settings(self.feat, self.reduce, self._options, storage, panel)
        self._define("spmm", scheduled, self._settings)
        role = "gather_sums" if storage.is_tiled else "gather"
        self._define(role, getattr(_programs, role), self.dtype, gather_idtype(matrix))
        self._ready("spmm")

    def __call__(self, X: Any, values: Any = None, out: Any = None, workspace: Any = None) -> Any:
        """``values`` stands in for those of ``A``, in the order in which it stores its entries."""
        if workspace is not None:
            return self._within(workspace, X, values, out)
        if out is None:
            is_vector = self.feat == 1 and len(getattr(X, "shape", ())) == 1
            out = self._empty((self.shape[0], self.feat)[: 2 - is_vector], X, "X")
        try:
            if values is None:
                self._with_values(X=X, Y=out)
            else:
                require_shape(values, (self.nnz,), "values")
                self._with_structure(X=X, Y=out, **self._slot_values(values))
        except InputError as error:
            raise renamed(error, X="X", Y="out", A="values", Values="values") from None
        return out

    def _workspace_size(self, kernel: Callable[[str], Kernel]) -> int:
        own = self._matrix._bound(kernel("spmm"), "A", self.format != "csr", False).workspace_size
        return own + SlotValues(self._matrix, self.format, self.dtype, kernel).workspace_size

    def _arguments(self) -> dict[str, Any]:
        return {"A": self._matrix, "feat": self.feat, "reduce": self.reduce, "format": self.format}

    def _bound(self, values: bool) -> Kernel:
        return self._matrix._bound(self._kernel("spmm"), "A", self.format != "csr", values)

    @functools.cached_property
    def _with_values(self) -> Kernel:
        return self._bound(True)

    @functools.cached_property
    def _with_structure(self) -> Kernel:
        kernel = self._bound(False)
        # After decomposition, the kernel takes the CSR values and never reads them.
        return kernel if self.format == "csr" else kernel.bind(A=self._matrix._values)

    @functools.cached_property
    def _slot_values(self) -> SlotValues:
        return SlotValues(self._matrix, self.format, self.dtype, self._kernel)


def spmm(A: Any, X: Any, reduce: str = "sum", **options: Any) -> Any:
    """Plans ``SpMM`` for the width and type of ``X``, and calls it."""
    feat = width_of(X, "X")
    return SpMM(A, feat, reduce, **{"dtype": dtype_name(X.dtype), **options})(X)
