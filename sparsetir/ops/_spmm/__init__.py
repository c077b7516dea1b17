"""A sparse matrix times a dense one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from sparsetir.errors import InputError
from sparsetir.ops import _programs
from sparsetir.ops._gms.tiles import used
from sparsetir.ops._options import choice, count, dtype_name, shape_of, width_of
from sparsetir.ops._plan import Common, Plan, renamed, require_shape
from sparsetir.ops._spmm.backward import OfExtremes, OfSums
from sparsetir.ops._spmm.candidates import candidates
from sparsetir.ops._spmm.csr import Tiling, panel_for, stays_near
from sparsetir.ops._spmm.kernels import Settings, scheduled
from sparsetir.ops._spmm.segments import segment_idtype, segment_length, segments_of
from sparsetir.ops._spmm.tiles import mend_arguments
from sparsetir.ops._storage import Storage, stored
from sparsetir.ops._values import SlotValues, gather_idtype
from sparsetir.runtime import Kernel
from sparsetir.runtime.views import view_of

REDUCERS = ("sum", "mean", "max", "min")
FORMATS = ("csr", "segments", "hyb", "bsr", "dbsr", "srbcrs")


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
        self._is_free = format == "auto" and getattr(A, "name", None) not in FORMATS
        self._kept = (0,) if reduce in ("max", "min") else ()
        panel = 0
        if storage.name == "csr" and not self._options.on_gpu:
            usual = panel_for(self.shape[1], self.nnz, self.feat, self._options)
            panel = self._setting("panel", usual)
        elif storage.name == "segments":
            self._segment = self._setting("segment", segment_length(matrix._entries), 1)
            storage = Storage(storage.name, segment_idtype(matrix._entries))
        tiling = Tiling()
        if storage.keeps_csr:
            is_near = stays_near(self.shape[1], self.feat, self._options)
            tiling = Tiling(panel, self._setting("tile", 0), self._setting("ahead", 0), is_near)
        self._settings = Settings(self.feat, self.reduce, self._options, storage, tiling)
        self._define("spmm", scheduled, self._settings)
        role = "gather_sums" if storage.is_tiled else "gather"
        self._define(role, getattr(_programs, role), self.dtype, gather_idtype(matrix))
        self._ready("spmm")

    def __call__(self, X: Any, values: Any = None, out: Any = None, workspace: Any = None) -> Any:
        """``values`` stands in for those of ``A``, in the order in which it stores its entries."""
        if workspace is not None:
            return self._within(workspace, X, values, out)
        if out is None:
            out = self._empty(self._results(X)[0][0], X, "X")
        try:
            if values is None:
                self._with_values(X=X, Y=out)
            else:
                require_shape(values, (self.nnz,), "values")
                own = {"A": values} if self._settings.storage.is_tiled else {}
                self._with_structure(X=X, Y=out, **own, **self._slot_values(values))
        except InputError as error:
            raise renamed(error, X="X", Y="out", A="values", Values="values") from None
        return out

    def _input_shapes(self) -> list[tuple[int | None, ...]]:
        return [(self.shape[1], self.feat), (self.nnz,)]

    def _matrices(self) -> list[Any]:
        return [self._matrix]

    def _candidates(self) -> list[dict[str, Any]]:
        return candidates(self._matrix._entries, self._settings, self._is_free)

    def _results(self, *inputs: Any) -> list[tuple[tuple[int, ...], str]]:
        is_vector = self.feat == 1 and len(shape_of(inputs[0], "X")) == 1
        return [((self.shape[0],) if is_vector else (self.shape[0], self.feat), self.dtype)]

    def _backward(
        self, grad: Any, inputs: Sequence[Any], kept: Sequence[Any], needs: Sequence[bool]
    ) -> list[Any]:
        X, values = (*inputs, None)[:2]
        return self._backward_pass(grad, X, values, kept, needs)[: len(inputs)]

    @functools.cached_property
    def _backward_pass(self) -> OfExtremes | OfSums:
        return (OfExtremes if self._kept else OfSums)(self)

    def _workspace_size(self, kernel: Callable[[str], Kernel]) -> int:
        own = self._bound(kernel("spmm"), False).workspace_size
        return own + SlotValues(self._matrix, self.format, self.dtype, kernel).workspace_size

    def _arguments(self) -> dict[str, Any]:
        return {"A": self._matrix, "feat": self.feat, "reduce": self.reduce, "format": self.format}

    def _bound(self, kernel: Kernel, values: bool) -> Kernel:
        if (storage := self._settings.storage).is_tiled:
            arguments = mend_arguments(self._matrix, storage.idtype, not values)
            kernel = kernel.bind(**used(arguments, kernel))
        if self.format != "segments":
            return self._matrix._bound(kernel, "A", self.format != "csr", values)
        return kernel.bind(**self._segments, A=self._matrix._values if values else None)

    @functools.cached_property
    def _segments(self) -> dict[str, Any]:
        return segments_of(self._matrix._entries, self._segment)

    @functools.cached_property
    def _with_values(self) -> Kernel:
        return self._bound(self._kernel("spmm"), True)

    @functools.cached_property
    def _with_structure(self) -> Kernel:
        kernel = self._bound(self._kernel("spmm"), False)
        # Over buckets, the kernel takes the CSR values and never reads them.
        return kernel.bind(A=self._matrix._values) if self.format == "hyb" else kernel

    @functools.cached_property
    def _slot_values(self) -> SlotValues:
        return SlotValues(self._matrix, self.format, self.dtype, self._kernel)


def spmm(A: Any, X: Any, reduce: str = "sum", **options: Any) -> Any:
    """Plans ``SpMM`` for the width and type of ``X``, and calls it."""
    options = {"dtype": dtype_name(view_of(X, "X").dtype), **options}
    return SpMM(A, width_of(X, "X"), reduce, **options)(X)
