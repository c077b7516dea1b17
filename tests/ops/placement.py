"""Moves a test's NumPy arrays to where a target reads them, and its results back."""

import ml_dtypes
import numpy as np
import torch


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view("int16")).view(torch.bfloat16)
    return torch.tensor(array)


def put(array, target):
    return to_torch(array).cuda() if target == "cuda" else array


def fetch(array):
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == torch.bfloat16:
        return array.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array.cpu().numpy()


def call(plan, x, values=None):
    """Calls an SpMM. The output starts as NaN, so an element that is left out shows."""
    out = put(np.full((plan.shape[0], plan.feat), np.nan, x.dtype), plan.target)
    values = None if values is None else put(values, plan.target)
    assert plan(put(x, plan.target), values, out=out) is out
    return fetch(out)


def run(plan, *arrays):
    """Calls a plan on arrays that are cast to its type, and gives the result in float64."""
    placed = [put(np.asarray(array).astype(plan.dtype), plan.target) for array in arrays]
    return fetch(plan(*placed)).astype("float64")


def assert_close(actual, expected, dtype):
    """Within a few roundings of the largest value."""
    tolerance = {"float64": 1e-13, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}[dtype]
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def sixteenths(rng, *shape):
    """Values that every type holds exactly."""
    return rng.integers(-16, 17, shape) / 16
