"""Refuses outputs whose memory is not theirs alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsetir.errors import InputError
from sparsetir.runtime.dlpack import raw_view
from sparsetir.runtime.signature import Signature
from sparsetir.runtime.views import View

# Deciding whether two strided arrays meet is NP-hard. Slices of one array take a few steps.
_MAX_WORK: Any = 100_000


def check_outputs(signature: Signature, views: Mapping[str, View]) -> None:
    for name, view in views.items():
        buffer = signature.buffers[name]
        if not buffer.written:
            continue
        if not view.writable:
            raise InputError(f"{buffer.label} is an output and must be writable, but is read-only")
        if _repeats_elements(view):
            raise InputError(
                f"{buffer.label} is an output, but its elements share memory: it has shape "
                f"{view.shape} and strides of {view.strides} bytes"
            )
        for other_name, other in views.items():
            if other_name != name and _overlap(view, other):
                raise InputError(
                    f"{buffer.label} is an output, but shares memory with "
                    f"{signature.buffers[other_name].label}; pass a copy of one of them"
                )


def _repeats_elements(view: View) -> bool:
    if view.contiguous or not view.nbytes:
        return False
    reach = view.itemsize
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _overlap(a: View, b: View) -> bool:
    if a.device != b.device or not (a.nbytes and b.nbytes):
        return False
    if a.contiguous and b.contiguous:
        return a.address < b.address + b.nbytes and b.address < a.address + a.nbytes
    try:
        # Only addresses are compared, so this holds for a GPU's memory too.
        return np.shares_memory(_outline(a), _outline(b), max_work=_MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def _outline(view: View) -> np.ndarray:
    return raw_view(view.address, view.shape, view.strides, view.itemsize, view)
