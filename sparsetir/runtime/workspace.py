"""Lets a caller lend the memory that calls would allocate for their temporaries."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from sparsetir.errors import InputError
from sparsetir.runtime.arrays import ALIGNMENT, is_tensor, numpy_dtype
from sparsetir.runtime.views import View, view_of


def padded(nbytes: int) -> int:
    """What a temporary takes of a workspace, wherever that starts."""
    return nbytes + ALIGNMENT


class Arena:
    def __init__(self, view: View) -> None:
        self.view, self.used = view, 0

    def take(self, nbytes: int, device: str) -> int | None:
        """The offset of ``nbytes`` aligned bytes; None if they are wanted on another device."""
        start = self.used + -(self.view.address + self.used) % ALIGNMENT
        if device != self.view.device or start + nbytes > self.view.nbytes:
            return None
        self.used = start + nbytes
        return start

    def array(self, count: int, dtype: str, device: str) -> Any:
        nbytes = count * numpy_dtype(dtype).itemsize
        if (start := self.take(nbytes, device)) is None:
            return None
        storage = self.view.array.reshape(-1)
        if not is_tensor(storage):
            return storage.view("uint8")[start : start + nbytes].view(numpy_dtype(dtype))
        import torch

        # A tensor's type can only change at an offset that the new type divides.
        if (storage.storage_offset() * self.view.itemsize + start) % numpy_dtype(dtype).itemsize:
            return None
        return storage.view(torch.uint8)[start : start + nbytes].view(getattr(torch, dtype))


CURRENT: contextvars.ContextVar[Arena | None] = contextvars.ContextVar("arena", default=None)


@contextlib.contextmanager
def lent(workspace: Any, needed: int, device: str, others: list[Any]) -> Iterator[None]:
    """``others`` are the call's arguments, which must not lie in the workspace."""
    view = view_of(workspace, "workspace")
    if not (view.contiguous and view.writable) or view.nbytes < needed:
        raise InputError(
            f"workspace must be a contiguous, writable array of at least {needed} bytes, but "
            + (f"has {view.nbytes}" if view.nbytes < needed else "is strided or read-only")
        )
    if not view.device.startswith(device):
        raise InputError(f"workspace must be on {device}, but is on {view.device}")
    for other in (view_of(x, "an argument") for x in others if hasattr(x, "__dlpack__")):
        ends = [(n - 1) * stride for n, stride in zip(other.shape, other.strides, strict=True)]
        low = other.address + sum(end for end in ends if end < 0)
        high = other.address + sum(end for end in ends if end > 0) + other.itemsize
        is_near = other.nbytes and view.nbytes and other.device == view.device
        if is_near and low < view.address + view.nbytes and view.address < high:
            raise InputError("workspace shares memory with another argument")
    token = CURRENT.set(Arena(view))
    try:
        yield
    finally:
        CURRENT.reset(token)
