"""The backward pass of RGCN."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from sparsetir.ops._gms import schedules
from sparsetir.ops._gms.gradients import without_bias
from sparsetir.ops._gms.program import edge_products
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.tiles import edge_tiles, used
from sparsetir.ops._gms.weight_gradient import schedules as weight_schedules
from sparsetir.ops._gms.weight_gradient.stages import chunked, edge_stages
from sparsetir.ops._plan import built
from sparsetir.runtime import Kernel, arrays


class EdgeGradients:
    """Each gradient's structure and kernel are made when it is first asked for."""

    def __init__(
        self,
        src: np.ndarray,
        dst: np.ndarray,
        rel: np.ndarray,
        nodes: int,
        relations: int,
        settings: Settings,
        target: str,
        arch: str | None,
    ) -> None:
        self._edges, self._nodes, self._relations = (src, dst, rel), nodes, relations
        self._settings, self._where, self._dtype = settings, (target, arch), settings.options.dtype
        # By whether the edges have values.
        self._to_features: dict[bool, Kernel] = {}
        self._to_weights: dict[bool, Kernel] = {}

    def features(self, grad: Any, W: Any, values: Any) -> Any:
        """The forward kernel, against the edges."""
        if (is_weighted := values is not None) not in self._to_features:
            self._to_features[is_weighted] = self._through_weights(
                self._reversed, is_weighted=is_weighted
            )
        out = arrays.empty((self._nodes, self._settings.c_in), self._dtype, grad)
        self._to_features[is_weighted](X=grad, W=W, Y=out, **_named(values))
        return out

    def weights(self, grad: Any, X: Any, values: Any) -> Any:
        if (is_weighted := values is not None) not in self._to_weights:
            settings = replace(self._settings, is_weighted=is_weighted)
            kernel = built(weight_schedules.scheduled, (settings,), *self._where)
            self._to_weights[is_weighted] = kernel.bind(**used(self._stages, kernel))
        shape = (self._relations, self._settings.c_in, self._settings.c_out)
        out = arrays.empty(shape, self._dtype, grad)
        self._to_weights[is_weighted](X=X, DY=grad, DW=out, **_named(values))
        return out

    def values(self, grad: Any, X: Any, W: Any) -> Any:
        """``dY[dst] @ W[rel].T`` once for all edges that share it, then times each ``X[src]``."""
        count, to_rows, to_edges = self._to_values
        rows = arrays.empty((count, self._settings.c_in), self._settings.options.accumulator, grad)
        to_rows(X=grad, W=W, Y=rows)
        out = arrays.empty(self._edges[0].shape, self._dtype, grad)
        to_edges(Rows=rows, X=X, Out=out)
        return out

    def _through_weights(self, tiles: dict[str, Any], **changes: Any) -> Kernel:
        settings = replace(self._settings.transposed(), **changes)
        return without_bias(built(schedules.scheduled, (settings,), *self._where), tiles, settings)

    @functools.cached_property
    def _reversed(self) -> dict[str, Any]:
        (src, dst, rel), sizes = self._edges, (self._nodes, self._nodes, self._relations)
        return edge_tiles(dst, src, rel, *sizes, self._settings.transposed())

    @functools.cached_property
    def _stages(self) -> dict[str, Any]:
        stages = edge_stages(*self._edges, self._nodes, self._settings)
        return chunked(stages, self._relations, self._settings)

    @functools.cached_property
    def _to_values(self) -> tuple[int, Kernel, Kernel]:
        (src, dst, rel), nodes, settings = self._edges, self._nodes, self._settings
        keys, rows = np.unique(rel.astype(np.int64) * nodes + dst, return_inverse=True)
        sizes = (nodes, keys.size, self._relations)
        tiles = edge_tiles(
            keys % nodes, np.arange(keys.size), keys // nodes, *sizes, settings.transposed()
        )
        idtype, options = settings.idtype, settings.options
        to_edges = built(edge_products, (settings.c_in, options, idtype), *self._where)
        ends = {"row_of": arrays.frozen(rows, idtype), "source_of": arrays.frozen(src, idtype)}
        to_rows = self._through_weights(tiles, keeps_sums=True)
        return keys.size, to_rows, to_edges.bind(n_rows=keys.size, nodes=nodes, **ends)


def _named(values: Any) -> dict[str, Any]:
    return {} if values is None else {"Values": values}
