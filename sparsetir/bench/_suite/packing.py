"""Stores arrays so that they deflate well: as steps where that pays, and byte by byte."""

import zlib
from typing import Any

import numpy as np

from sparsetir.runtime import archive, arrays
from sparsetir.runtime.archive import Json

_SAMPLE = 1 << 15


def _planes(words: np.ndarray, in_steps: bool) -> np.ndarray:
    """The first byte of every word, then the second, and so on."""
    words = np.diff(words, prepend=words.dtype.type(0)) if in_steps else words
    return words.view(np.uint8).reshape(-1, words.itemsize).T


class Packer(archive.Writer):
    def array(self, array: np.ndarray) -> Json:
        words = np.ascontiguousarray(array).reshape(-1).view(f"int{8 * array.itemsize}")
        sample = words[len(words) // 2 :][:_SAMPLE]
        in_steps = min(
            (False, True), key=lambda x: len(zlib.compress(_planes(sample, x).tobytes()))
        )
        planes = super().array(_planes(words, in_steps))
        return {**planes, "in_steps": in_steps, "type": array.dtype.name, "extents": array.shape}


class Unpacker(archive.Reader):
    def array(self, described: Json) -> Any:
        planes = super().array(described)
        words = planes.T.copy().reshape(-1).view(f"int{8 * len(planes)}")
        words = words.cumsum(dtype=words.dtype) if described["in_steps"] else words
        words = words.reshape(described["extents"])
        if described["type"] != "bfloat16":
            return arrays.frozen(words.view(described["type"]))
        # NumPy has no bfloat16 of its own.
        import torch

        return torch.tensor(words).view(torch.bfloat16)
