"""The GraphSAGE benchmark: a training step with mean aggregation, beside PyG's."""

from collections.abc import Iterator, Sequence
from typing import Any

from sparsetir.bench._case import Entry
from sparsetir.bench._device import Device
from sparsetir.bench._training import training_cases


def cases(
    files: Sequence[str], feats: Sequence[int], device: Device, **reading: Any
) -> Iterator[Entry]:
    return training_cases(_layer, files, feats, device, shows_memory=False, **reading)


def _layer(nn: Any, feat: int) -> Any:
    return nn.SAGEConv(feat, feat)
