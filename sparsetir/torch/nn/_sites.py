"""The sites of a sparse tensor, with the plans that were made for them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetir.ops import SparseConv, SparsePool
from sparsetir.runtime.cuda import in_use
from sparsetir.torch._plans import DifferentiablePlan

# Far more than the kinds of layer that a network runs over one set of sites.
_MOST_PLANS = 64


@dataclass(frozen=True)
class Window:
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool = False


class Sites:
    """Never changes. It leads only to the sites made from it, so a chain is freed without gc."""

    def __init__(self, coords: np.ndarray, shape: tuple[int, ...]) -> None:
        self.coords, self.shape = coords, shape
        self.batches = int(coords[:, 0].max(initial=-1)) + 1
        self._indices: Tensor | None = None
        self._plans: dict[Hashable, tuple[DifferentiablePlan, Sites | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indices": None, "_plans": {}}

    def indices_like(self, like: Tensor) -> Tensor:
        """Our own copy, which must not be given away. It is int32 or int64, to hold any site."""
        dtype = torch.int64 if like.dtype == torch.int64 else torch.int32
        kept = self._indices
        if kept is None or (kept.dtype, kept.device) != (dtype, like.device):
            kept = self._indices = torch.tensor(self.coords, dtype=dtype, device=like.device)
        return in_use(kept)

    def are(self, indices: Tensor, shape: tuple[int, ...]) -> bool:
        """By content, since an edit through ``.data`` or ``.numpy()`` leaves no other trace."""
        return shape == self.shape and torch.equal(self.indices_like(indices), indices)

    def planned(
        self, settings: Hashable, make: Callable[[], SparseConv | SparsePool], moves: bool = True
    ) -> tuple[DifferentiablePlan, "Sites"]:
        """The plan, and the sites of its result. Without ``moves``, these are not worked out."""
        if (found := self._plans.pop(settings, None)) is None:
            plan = make()
            is_new = moves and plan.out_coords is not plan.coords
            found = (
                DifferentiablePlan(plan),
                Sites(plan.out_coords, plan.out_shape) if is_new else None,
            )
        self._plans[settings] = found
        for oldest in list(self._plans)[:-_MOST_PLANS]:
            self._plans.pop(oldest, None)
        return found[0], found[1] or self


@dataclass(frozen=True)
class Step:
    """What an inverse convolution needs to know of the layer that it undoes."""

    window: Window
    before: Sites
    after: Sites
