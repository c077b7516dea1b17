"""Keeps plans by the content of the arrays that they were made from.

Neither a tensor's address nor its version counter would do: both stay as they are when it is
edited through ``.data`` or ``.numpy()``. So a lookup compares it with a kept copy.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsetir._toolchain.forks import fork_safe_lock
from sparsetir.runtime.arrays import same_memory

Made = TypeVar("Made")

# A plan holds about this many copies of its structure: sorted, transposed, and their orders.
_COPIES_IN_A_PLAN = 2
_LOCK = fork_safe_lock()


class Structure:
    """Copies of some arrays, as tensors, under which ``cache`` files what is made from them."""

    def __init__(self, cache: "PlanCache", tensors: Sequence[Tensor]) -> None:
        self._cache, self.kind = cache, _kind(tensors)
        with torch.inference_mode(False):
            self.tensors = [tensor.clone() for tensor in tensors]
        # Any stream may read the copies. Each reader waits for its result, so none outlives them.
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        self.nbytes = sum(tensor.nbytes for tensor in tensors)

    def get(
        self,
        settings: Hashable,
        make: Callable[[], Made],
        weigh: Callable[[Made], int] | None = None,
    ) -> Made:
        """What ``make`` gave for these settings. ``weigh`` estimates the bytes that it holds."""
        if (found := self._cache._find(self, settings)) is not None:
            return found[0]
        # What is made under inference mode may serve training later.
        with torch.inference_mode(False), torch.no_grad():
            made = make()
        nbytes = _COPIES_IN_A_PLAN * self.nbytes if weigh is None else weigh(made)
        self._cache._add(self, settings, made, nbytes)
        return made


class PlanCache:
    """Drops the least recently used plans when there are too many, or they are too large.

    The latest structure is spared the limit on bytes, or a large graph would be planned in
    every call. Plans are made outside the lock, so two threads may both make one.
    """

    def __init__(self, most_plans: int = 256, most_bytes: int = 2**30) -> None:
        self.most_plans, self.most_bytes = most_plans, most_bytes
        self._plans: OrderedDict[tuple[Structure, Hashable], tuple[Any, int]] = OrderedDict()
        # How many plans each structure has.
        self._structures: OrderedDict[Structure, int] = OrderedDict()
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._plans)

    def structure(self, *arrays: Tensor | np.ndarray) -> Structure:
        """The one object that stands for arrays of these shapes, types, devices and contents."""
        tensors = [_contiguous(array) for array in arrays]
        kind = _kind(tensors)
        with _LOCK:
            alike = [known for known in reversed(self._structures) if known.kind == kind]
        for known in alike:
            if all(map(_equal, known.tensors, tensors)):
                return known
        return Structure(self, tensors)

    def get(
        self,
        arrays: Sequence[Tensor | np.ndarray],
        settings: Hashable,
        make: Callable[[], Made],
        weigh: Callable[[Made], int] | None = None,
    ) -> Made:
        """``make`` must give something that shares no memory with ``arrays``, as a plan does."""
        return self.structure(*arrays).get(settings, make, weigh)

    def clear(self) -> None:
        with _LOCK:
            self._plans.clear()
            self._structures.clear()
            self.nbytes = 0

    def _find(self, structure: Structure, settings: Hashable) -> tuple[Any, int] | None:
        with _LOCK:
            found = self._plans.get((structure, settings))
            if found is not None:
                self._plans.move_to_end((structure, settings))
                self._structures.move_to_end(structure)
            return found

    def _add(self, structure: Structure, settings: Hashable, made: Any, nbytes: int) -> None:
        with _LOCK:
            if (structure, settings) in self._plans:
                return
            others = self._structures.pop(structure, 0)
            self._structures[structure] = others + 1
            self._plans[structure, settings] = made, nbytes
            self.nbytes += nbytes + (0 if others else structure.nbytes)
            while len(self._plans) > self.most_plans:
                self._drop(next(iter(self._plans)))
            while self.nbytes > self.most_bytes and len(self._structures) > 1:
                self._drop(next(key for key in self._plans if key[0] is not structure))

    def _drop(self, key: tuple[Structure, Hashable]) -> None:
        structure = key[0]
        self.nbytes -= self._plans.pop(key)[1]
        self._structures[structure] -= 1
        if not self._structures[structure]:
            del self._structures[structure]
            self.nbytes -= structure.nbytes


def _contiguous(array: Tensor | np.ndarray) -> Tensor:
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return array.detach().contiguous()


def _kind(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _equal(kept: Tensor, given: Tensor) -> bool:
    if not kept.is_cpu:
        return torch.equal(kept, given)
    return same_memory(kept.data_ptr(), given.data_ptr(), kept.nbytes)


PLANS = PlanCache()
