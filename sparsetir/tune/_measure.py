"""Checks a candidate's results, and times it against another."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsetir.runtime import cuda
from sparsetir.runtime.views import view_of

Call = Callable[[], Any]

# Of the largest value. Candidates may add in any order.
_TOLERANCE = {"float64": 1e-11, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
_SAMPLE_SECONDS = 0.003


def taken(results: Any, spoil: bool = True) -> list[np.ndarray]:
    """Copies on the host. The originals are spoilt, as the next call may get the same memory."""
    copies = []
    for result in results if isinstance(results, tuple | list) else [results]:
        view = view_of(result, "a candidate's result")
        copies.append(view.on_host().reshape(view.shape).copy())
        if spoil and view.writable:
            view.array[...] = math.nan if "float" in view.dtype else 113
    return copies


def mismatch(results: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
    if [x.shape for x in results] != [x.shape for x in expected]:
        return f"the shapes are {[x.shape for x in results]}"
    for result, right in zip(results, expected, strict=True):
        scale = abs(right[np.isfinite(right)]).max(initial=0).item()
        tolerance = _TOLERANCE.get(result.dtype.name, 0)
        room = tolerance * scale
        kind = np.promote_types(right.dtype, np.float32) if tolerance else right.dtype
        close = np.isclose(
            result.astype(kind, copy=False), right.astype(kind, copy=False), 0, room, True
        )
        if not close.all():
            return f"{close.size - close.sum():,} of {close.size:,} values are wrong"
    return None


def _seconds(call: Call, repeats: int, target: str) -> float:
    wait = cuda.require_torch().cuda.synchronize if target == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def speedup(call: Call, rival: Call, rounds: int, target: str) -> float:
    """The two take turns, so that a busy machine slows both alike."""
    calls, ratios = (call, rival), []
    first = [_seconds(each, 1, target) for each in calls]
    repeats = [math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-5)) for seconds in first]
    for number in range(rounds):
        times = {k: _seconds(calls[k], repeats[k], target) for k in (number % 2, 1 - number % 2)}
        ratios.append(times[1] / times[0])
        if number and max(ratios) < 0.6:
            break
    return statistics.median(ratios)
