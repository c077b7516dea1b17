"""Repeats a call that has passed its checks, for arguments that differ only in their addresses."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparsetir.runtime.arrays import address_of, is_tensor
from sparsetir.runtime.launch import Launch
from sparsetir.runtime.signature import Buffer, Parameter, Scalar, Signature
from sparsetir.runtime.views import View

# Takes the arguments and their words. False means that it ran nothing, and all checks must run.
Shortcut = Callable[[Sequence[Any], list[Any]], bool]

_ndarray = np.ndarray
_tensor_types: set[type] = set()


def fingerprint(values: Sequence[Any], key: list[Any]) -> list[Any] | None:
    """Appends to ``key`` all that the checks depend on, but for the addresses.

    Returns a word for each value, which is an array's address or a float itself, or else None
    if some value is of a kind that has no shortcut.
    """
    words: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is _ndarray:
            key.append((value.shape, value.dtype, value.flags.num))
            words.append(address_of(value))
        elif kind in _tensor_types:
            try:
                words.append(value.data_ptr())
                is_plain = value.is_contiguous() and not value.is_neg()
                key.append((value.shape, value.dtype, value.device, is_plain))
            except RuntimeError:
                # Sparse, nested and traced tensors have no address or no shape.
                return None
        elif isinstance(value, float):
            key.append(float)
            words.append(float(value))
        elif value is None or isinstance(value, int | np.integer):
            key.append((kind, value))
            words.append(0)
        else:
            if is_tensor(value):
                # isinstance is slow for torch's types, so the next call looks the type up.
                _tensor_types.add(kind)
            return None
    return words


def make_shortcut(
    signature: Signature,
    params: Sequence[Parameter],
    values: Sequence[Any],
    views: Mapping[str, View],
    template: list[Any],
    launch: Launch,
) -> Shortcut | None:
    """``template`` holds the executor's arguments of a call that used ``values`` in place."""
    arrays: list[tuple[int, Buffer, int]] = []
    floats: list[tuple[int, int]] = []
    for k, (param, value) in enumerate(zip(params, values, strict=True)):
        if isinstance(param, Buffer) and value is not None:
            arrays.append((k, param, views[param.name].nbytes))
        elif isinstance(param, Scalar) and isinstance(value, float):
            floats.append((k, signature.slots[param.name]))
        elif isinstance(param, Scalar) and hasattr(value, "__dlpack__"):
            # The key does not hold what is inside an array.
            return None
    # An empty array is never touched, so the template's stale address serves.
    arrays = [entry for entry in arrays if entry[2]]
    places = [(k, signature.slots[buffer.name], buffer.alignment) for k, buffer, _ in arrays]
    apart = [
        (k, nbytes, other, other_nbytes)
        for k, buffer, nbytes in arrays
        for other, other_buffer, other_nbytes in arrays
        if k < other and (buffer.written or other_buffer.written)
    ]
    tensors = [k for k, buffer, _ in arrays if buffer.written and is_tensor(values[k])]
    mark_written = version_counter() if tensors else None

    def shortcut(values: Sequence[Any], words: list[Any]) -> bool:
        args = template.copy()
        for k, slot, alignment in places:
            args[slot] = address = words[k]
            if address % alignment or not address:
                return False
        for k, nbytes, other, other_nbytes in apart:
            if -other_nbytes < words[other] - words[k] < nbytes:
                return False
        for k, slot in floats:
            args[slot] = words[k]
        launch(args)
        if mark_written:
            for k in tensors:
                mark_written((values[k],))
        return True

    return shortcut


def version_counter() -> Callable[[Sequence[Any]], None]:
    """Tells autograd that tensors were written, so that it refuses a stale saved value."""
    return sys.modules["torch"].autograd.graph.increment_version
