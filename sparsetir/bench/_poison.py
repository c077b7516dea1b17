"""Fills new tensors with NaN, so that no result passes on what an earlier call left there."""

from typing import Any

import torch


class Poisoning(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if func is torch.empty:
            made.view(-1).view(torch.uint8).fill_(255)
        return made
