"""What the backward passes over a gather-matmul-scatter share."""

from typing import Any

import numpy as np

from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.tiles import used
from sparsetir.runtime import Kernel, arrays
from sparsetir.runtime.views import view_of


def packed(grad: Any) -> Any:
    """One copy of a strided or expanded gradient, where each kernel would make its own."""
    view = view_of(grad, "the gradient")
    return view.array if view.contiguous else view.copy(arrays.ALIGNMENT).array


def without_bias(kernel: Kernel, structure: dict[str, Any], settings: Settings) -> Kernel:
    zeros = arrays.frozen(np.zeros(settings.c_out), settings.options.dtype)
    return kernel.bind(Bias=zeros, **used(structure, kernel))
