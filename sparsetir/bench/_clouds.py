"""The voxels that the convolution benchmark runs on: the user's scans, or a generated scene."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsetir.bench._device import Device
from sparsetir.bench._matrices import named
from sparsetir.bench._patterns import Edges
from sparsetir.errors import InputError
from sparsetir.io import load_points, voxelize

VOXEL_METRES = 0.05


@dataclass(frozen=True)
class Cloud:
    name: str
    # Sorted, as `voxelize` gives them.
    coords: np.ndarray
    shape: tuple[int, ...]

    def neighbours(self) -> Edges:
        """The pairs of a submanifold 3x3x3 convolution, found without the operator's own map."""
        padded = [extent + 2 for extent in self.shape]
        steps = np.array([padded[1] * padded[2], padded[2], 1])
        keys = self.coords[:, 1:] @ steps
        sources, targets = [], []
        for offset in itertools.product((-1, 0, 1), repeat=3):
            wanted = keys + steps @ offset
            found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            targets.append(np.flatnonzero(keys[found] == wanted))
            sources.append(found[targets[-1]])
        taps = np.arange(len(sources)).repeat([len(found) for found in sources])
        return Edges(
            np.concatenate(sources), np.concatenate(targets), taps, len(keys), len(sources)
        )


def benchmark_clouds(files: Sequence[str], device: Device, **reading: Any) -> list[Cloud]:
    """All are loaded now, so that a bad file fails before any timing."""
    if not files:
        sizes = device.sized((2, 60, 0.3), (40, 1_500, 6.0), (250, 1_500, 11.0))
        return [_cloud("scene", _scene(*sizes))]
    return [_cloud(name, load_points(file, **reading)) for name, file in named(files)]


def _cloud(name: str, points: np.ndarray) -> Cloud:
    if not len(points):
        raise InputError(f"{name}: the cloud has no points, so there is nothing to measure")
    try:
        coords, shape, _ = voxelize(points, VOXEL_METRES)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if math.prod(extent + 2 for extent in shape) >= 2**63:
        raise InputError(f"{name}: the grid {shape} is too large; are the points in metres?")
    return Cloud(name, coords, shape)


def _scene(objects: int, points_each: int, metres: float) -> np.ndarray:
    """Points on spheres of several sizes, since a scanner sees only surfaces."""
    generator = np.random.default_rng(0)
    directions = generator.normal(size=(objects, points_each, 3))
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    centres = generator.uniform(0, metres, (objects, 1, 3))
    radii = generator.uniform(0.5, 1.5, (objects, 1, 1)) * VOXEL_METRES * math.sqrt(points_each / 8)
    return (centres + radii * directions).reshape(-1, 3)
