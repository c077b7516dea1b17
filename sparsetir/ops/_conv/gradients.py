"""The backward pass of a convolution."""

import functools
from dataclasses import replace
from typing import Any

from sparsetir.ops._conv import epilogues, pointwise
from sparsetir.ops._conv.neighbours import NeighbourMap
from sparsetir.ops._gms import schedules
from sparsetir.ops._gms.gradients import without_bias
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.tiles import used
from sparsetir.ops._gms.weight_gradient import schedules as weight_schedules
from sparsetir.ops._gms.weight_gradient.stages import chunked
from sparsetir.ops._plan import Recipe, built
from sparsetir.runtime import Kernel, arrays

_BIAS_SPAN, _MOST_BIAS_PARTS = 64, 2048


class ConvGradients:
    """Each gradient's structure and kernel are made when it is first asked for."""

    def __init__(
        self,
        sites: NeighbourMap,
        settings: Settings,
        is_direct: bool,
        target: str,
        arch: str | None,
    ) -> None:
        self._sites, self._is_direct, self._where = sites, is_direct, (target, arch)
        self._activation, self._settings = settings.activation, replace(settings, activation=None)
        self._options, self._dtype = settings.options, settings.options.dtype

    def activated(self, linear: Any) -> Any:
        """The step that the forward kernel leaves out when the activation's argument is kept."""
        return self._elementwise(epilogues.activate, linear)

    def activation(self, grad: Any, kept: Any) -> Any:
        return self._elementwise(epilogues.activation_gradient, kept, grad)

    def features(self, grad: Any, W: Any) -> Any:
        """The forward kernel, from the outputs to the inputs."""
        out = arrays.empty((len(self._sites.coords), self._settings.c_in), self._dtype, grad)
        self._to_features(X=grad, W=W.reshape(*W.shape[:2], -1), Y=out)
        return out

    def weights(self, grad: Any, X: Any, shape: tuple[int, ...]) -> Any:
        out = arrays.empty(shape, self._dtype, grad)
        self._to_weights(X=X, DY=grad, DW=out.reshape(-1))
        return out

    def bias(self, grad: Any) -> Any:
        out = arrays.empty((self._settings.c_out,), self._dtype, grad)
        rows = len(self._sites.out_coords)
        span = max(_BIAS_SPAN, -(-rows // _MOST_BIAS_PARTS))
        kernel = self._built(epilogues.bias_gradient, self._settings.c_out, self._options)
        kernel(DY=grad, DBias=out, parts=-(-rows // span), span=span)
        return out

    def _built(self, recipe: Recipe, *settings: Any) -> Kernel:
        return built(recipe, settings, *self._where)

    def _elementwise(self, recipe: Recipe, *operands: Any) -> Any:
        out = arrays.empty(operands[0].shape, self._dtype, operands[0])
        kernel = self._built(recipe, self._activation, self._options)
        kernel(*(array.reshape(-1) for array in (*operands, out)))
        return out

    @functools.cached_property
    def _to_features(self) -> Kernel:
        settings = self._settings.transposed()
        if self._is_direct:
            recipe, structure = pointwise.scheduled, {"n_out": len(self._sites.coords)}
        else:
            recipe, structure = schedules.scheduled, self._sites._tiled_in_reverse(settings)
        return without_bias(self._built(recipe, settings), structure, settings)

    @functools.cached_property
    def _to_weights(self) -> Kernel:
        stages, settings = self._sites._staged(self._settings.idtype), self._settings
        kernel = self._built(weight_schedules.scheduled, settings)
        return kernel.bind(**used(chunked(stages, self._sites._geometry.volume, settings), kernel))
