"""Measures how fast this machine moves memory and multiplies."""

from dataclasses import dataclass
from functools import partial
from operator import matmul, setitem

import numpy as np

from sparsetir.bench._case import Call, Work
from sparsetir.bench._device import Device

_COPIED_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}
_SIDES = 512, 1024, 2048, 4096, 8192
_LONG_PRODUCT_SECONDS = 0.03
_TRIES = 5


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    def binding(self, work: Work) -> tuple[str, float]:
        """The limit that allows the work less speed, and the seconds that it would take there."""
        memory, fma = work.bytes / self.bytes_per_second, work.flops / self.flops_per_second
        return ("memory", memory) if memory >= fma else ("FMA", fma)


def measure_limits(device: Device) -> Limits:
    return Limits(_copy_rate(device), _product_rate(device))


def _copy_rate(device: Device) -> float:
    """Bytes read and bytes written both count."""
    size = _COPIED_BYTES[device.target]
    source, copy = (device.ones(size // 4) for _ in range(2))
    return 2 * size / _best_seconds(partial(setitem, copy, np.s_[:], source), device)


def _product_rate(device: Device) -> float:
    """The best of growing products. CPU kernels compute in float32, whatever they store."""
    rates = []
    for side in _SIDES:
        left, right = device.random(
            (side, side), (side, side), dtype=device.dtype if device.is_gpu else "float32"
        )
        seconds = _best_seconds(partial(matmul, left, right), device)
        rates.append(2 * side**3 / seconds)
        if seconds > _LONG_PRODUCT_SECONDS:
            break
    return max(rates)


def _best_seconds(call: Call, device: Device) -> float:
    return min(device.kernel_seconds(call, 1) for _ in range(_TRIES))
