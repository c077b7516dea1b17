"""Repeats a call that has passed its checks, for arguments that differ only in their addresses."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsetir.runtime import scalars, sizes
from sparsetir.runtime.arrays import address_of, is_tensor
from sparsetir.runtime.launch import Launch
from sparsetir.runtime.signature import Buffer, Parameter, Scalar, Signature, Unused
from sparsetir.runtime.views import View

# Takes the arguments' values. False means that it ran nothing, and that all checks must run.
Shortcut = Callable[[Sequence[Any]], bool]


@dataclass
class Guards:
    """What each argument must be like. An entry starts with the argument's number."""

    arrays: list[tuple[Any, ...]] = field(default_factory=list)
    tensors: list[tuple[Any, ...]] = field(default_factory=list)
    constants: list[tuple[int, type, Any]] = field(default_factory=list)
    variables: list[tuple[int, int, Scalar]] = field(default_factory=list)
    written_tensors: list[int] = field(default_factory=list)


def guards_for(
    signature: Signature, params: Sequence[Parameter], values: Sequence[Any], bound: Sequence[str]
) -> Guards | None:
    """None if some value is of a kind that has no shortcut. ``bound`` names the bound scalars."""
    checked = [limit.size for limit in signature.limits]
    checked += [end for buffer in signature.buffers.values() for end in buffer.domain or ()]
    fixed = {*bound, *sizes.names_in(*checked)}
    guards = Guards()
    for k, (param, value) in enumerate(zip(params, values, strict=True)):
        slot, kind = signature.slots[param.name], type(value)
        if isinstance(param, Unused):
            continue
        if value is None:
            guards.constants.append((k, kind, None))
        elif isinstance(param, Scalar):
            if not (param.is_size or param.name in fixed or params.count(param) > 1):
                guards.variables.append((k, slot, param))
            elif isinstance(value, int | float | np.generic):
                guards.constants.append((k, kind, value))
            else:
                return None
        elif isinstance(value, np.ndarray):
            form = (kind, value.shape, value.dtype, value.flags.num)
            guards.arrays.append((k, slot, *form, param.alignment))
        elif is_tensor(value):
            form = (kind, value.shape, value.dtype, value.device)
            guards.tensors.append((k, slot, *form, param.alignment))
            if param.written:
                guards.written_tensors.append(k)
        else:
            return None
    return guards


def make_shortcut(
    signature: Signature,
    guards: Guards,
    views: Mapping[str, View],
    template: list[Any],
    launch: Launch,
) -> Shortcut:
    """``template`` holds the executor's arguments of a call that used ``views`` in place."""
    arrays, tensors, written_tensors = guards.arrays, guards.tensors, guards.written_tensors
    constants, variables = guards.constants, guards.variables
    apart = _pairs_kept_apart(signature, views)
    mark_written = version_counter() if written_tensors else None

    # One flat function: each further Python call would add a tenth to the cost.
    def shortcut(values: Sequence[Any]) -> bool:
        args = template.copy()
        for k, slot, kind, shape, dtype, flags, alignment in arrays:
            value = values[k]
            if type(value) is not kind or value.shape != shape or value.flags.num != flags:
                return False
            args[slot] = address = address_of(value)
            if address % alignment or (value.dtype is not dtype and value.dtype != dtype):
                return False
        for k, slot, kind, shape, dtype, device, alignment in tensors:
            value = values[k]
            if type(value) is not kind or value.dtype is not dtype or value.device != device:
                return False
            try:
                args[slot] = address = value.data_ptr()
                if value.shape != shape or not value.is_contiguous() or value.is_neg():
                    return False
            except RuntimeError:
                # Sparse, nested and traced tensors have no address or no shape.
                return False
            if address % alignment or not (address or 0 in shape):
                return False
        for k, kind, constant in constants:
            if type(values[k]) is not kind or values[k] != constant:
                return False
        for slot, other, below, above in apart:
            if below < args[other] - args[slot] < above:
                return False
        for k, slot, scalar in variables:
            if values[k] is None:
                return False
            args[slot] = scalars.convert(scalar, values[k])
        launch(args)
        if mark_written:
            for k in written_tensors:
                mark_written((values[k],))
        return True

    return shortcut


def _pairs_kept_apart(
    signature: Signature, views: Mapping[str, View]
) -> list[tuple[int, int, int, int]]:
    """Two slots, and the open range of distances between their addresses that is an overlap."""
    spans: list[tuple[int, Buffer, int]] = [
        (signature.slots[name], signature.buffers[name], view.nbytes)
        for name, view in views.items()
        if view.nbytes
    ]
    return [
        (slot, other, -other_nbytes, nbytes)
        for slot, buffer, nbytes in spans
        for other, other_buffer, other_nbytes in spans
        if slot < other and (buffer.written or other_buffer.written)
    ]


def version_counter() -> Callable[[Sequence[Any]], None]:
    """Tells autograd that tensors were written, so that it refuses a stale saved value."""
    return sys.modules["torch"].autograd.graph.increment_version
