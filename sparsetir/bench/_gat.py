"""The GAT benchmark: a training step's time and peak memory, beside PyG's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from sparsetir.bench._case import Entry
from sparsetir.bench._device import Device
from sparsetir.bench._training import training_cases

_HEADS = 8


def cases(
    files: Sequence[str], feats: Sequence[int], device: Device, **reading: Any
) -> Iterator[Entry]:
    return training_cases(_layer, files, feats, device, shows_memory=True, **reading)


def _layer(nn: Any, feat: int) -> Any:
    heads = math.gcd(feat, _HEADS)
    return nn.GATConv(feat, feat // heads, heads)
