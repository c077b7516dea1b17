"""Each operator in plain torch, which in float64 gives the right results and gradients."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparsetir.bench._suite.structures import Structure

# Takes the call's inputs, and gives its result or a tuple of results.
Formula = Callable[..., Any]
Settings = dict[str, Any]


def formula_of(operator: str, given: Structure, settings: Settings, device: Any) -> Formula:
    if operator in ("conv", "pool"):
        count, pairs = pairs_of(given, settings)
        taps = [[torch.tensor(side, device=device) for side in pair] for pair in pairs]
        return (_conv if operator == "conv" else _pool)(count, taps, settings)
    tensors = {name: torch.tensor(array, device=device) for name, array in given.items()}
    return _OVER_TENSORS[operator](tensors, settings)


def with_gradients(formula: Formula, inputs: list[Any], grads: list[Any]) -> list[Any]:
    """The results, and then, if `grads` has theirs, the inputs' gradients."""
    leaves = [x.detach().requires_grad_(bool(grads)) for x in inputs]
    results = formula(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    found = torch.autograd.grad(results, leaves, grads) if grads else ()
    return [x.detach() for x in (*results, *found)]


def _joined(terms: Any, rows: Any, count: int, reduce: str = "sum") -> Any:
    """Joins the terms of each row. An empty row gives 0."""
    zeros, along = terms.new_zeros(count, *terms.shape[1:]), (-1, *[1] * (terms.ndim - 1))
    if reduce == "sum":
        return zeros.index_add(0, rows, terms)
    lengths = rows.bincount(minlength=count).view(along)
    if reduce != "max":
        return zeros.index_add(0, rows, terms) / lengths.clamp(min=1)
    peaks = (zeros - torch.inf).scatter_reduce(0, rows.view(along).expand_as(terms), terms, "amax")
    return torch.where(lengths > 0, peaks, zeros)


def _shares(scores: Any, rows: Any, count: int) -> Any:
    powers = (scores - _joined(scores.detach(), rows, count, "max")[rows]).exp()
    return powers / _joined(powers, rows, count)[rows]


def _spmm(A: Settings, settings: Settings) -> Formula:
    def spmm(X: Any, values: Any = A["values"]) -> Any:
        terms = X[A["cols"]] * values.to(X.dtype)[:, None]
        return _joined(terms, A["rows"], len(X), settings.get("reduce", "sum"))

    return spmm


def _sddmm(A: Settings, settings: Settings) -> Formula:
    return lambda X, Y: (X[A["rows"]] * Y[A["cols"]]).sum(1)


def _softmax(A: Settings, settings: Settings) -> Formula:
    size = int(A["size"])
    return lambda scores: _shares(scores, A["rows"], size)


def _attention(A: Settings, settings: Settings) -> Formula:
    size, group = int(A["size"]), settings["heads"] // settings["kv_heads"]
    mask = A["rows"].new_zeros((size, size), dtype=torch.bool)
    mask[A["rows"], A["cols"]] = True

    def attention(Q: Any, K: Any, V: Any) -> Any:
        repeated = (Q, K.repeat_interleave(group, 1), V.repeat_interleave(group, 1))
        by_head = (x.transpose(0, 1)[None] for x in repeated)
        return torch.nn.functional.scaled_dot_product_attention(*by_head, mask)[0].transpose(0, 1)

    return attention


def _gat(A: Settings, settings: Settings) -> Formula:
    rows, cols = A["rows"], A["cols"]

    def gat(x: Any, src: Any, dst: Any, bias: Any = None, keep: Any = None) -> Any:
        raw = src[cols] + dst[rows] if bias is None else src[cols] + dst[rows] + bias
        shares = _shares(torch.nn.functional.leaky_relu(raw, settings["slope"]), rows, len(x))
        shares = shares if keep is None else shares * keep
        y = _joined(x[cols] * shares.to(x.dtype)[..., None], rows, len(x))
        return y if bias is None else (y, shares)

    return gat


def _rgcn(edges: Settings, settings: Settings) -> Formula:
    order = edges["rel"].argsort()
    counts = edges["rel"].bincount(minlength=int(edges["sizes"][1])).tolist()
    src, dst = edges["src"][order], edges["dst"][order]

    def rgcn(X: Any, W: Any, values: Any = None) -> Any:
        terms = torch.cat([x @ w for x, w in zip(X[src].split(counts), W, strict=True)])
        return _joined(terms if values is None else terms * values[order, None], dst, len(X))

    return rgcn


def _rope(given: Settings, settings: Settings) -> Formula:
    starts, pairs = given["indptr"], settings["rope_dim"] // 2
    firsts = starts[:-1].repeat_interleave(starts.diff())
    positions = torch.arange(len(firsts), device=firsts.device) - firsts
    side, shape = (-2, (2, pairs)) if settings["pairing"] == "neox" else (-1, (pairs, 2))

    def rope(X: Any, cos: Any, sin: Any) -> Any:
        a, b = X[..., : 2 * pairs].unflatten(-1, shape).unbind(side)
        cos, sin = cos[positions, None], sin[positions, None]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], side)
        return torch.cat([turned.flatten(-2), X[..., 2 * pairs :]], -1)

    return rope


def pairs_of(given: Structure, settings: Settings) -> tuple[int, list[tuple[Any, Any]]]:
    """How many outputs there are, and each tap's inputs and outputs.

    The window is either submanifold, or as wide as its stride and unpadded.
    """
    sites, shape, width = given["coords"][:, 1:], given["shape"], settings["kernel_size"]
    corners = sites - width // 2
    if not settings.get("submanifold"):
        corners = np.unique(sites // width, axis=0) * width
        corners = corners[(corners + width <= shape).all(axis=1)]
    numbers, pairs = np.full(shape + 2 * width, -1), []
    numbers[tuple((sites + width).T)] = np.arange(len(sites))
    for tap in itertools.product(range(width), repeat=3):
        found = numbers[tuple((corners + tap + width).T)]
        pairs.append((found[found >= 0], np.flatnonzero(found >= 0)))
    return len(corners), pairs


def _conv(count: int, taps: list[Any], settings: Settings) -> Formula:
    """With groups, it is depthwise."""
    outputs = torch.cat([outputs for _, outputs in taps])
    product = torch.mul if "groups" in settings else torch.matmul

    def conv(X: Any, W: Any, bias: Any = 0) -> Any:
        by_tap = zip(taps, W.flatten(2).permute(2, 1, 0), strict=True)
        terms = torch.cat([product(X[inputs], w) for (inputs, _), w in by_tap])
        y = _joined(terms, outputs, count) + bias
        name = settings.get("activation")
        return getattr(torch.nn.functional, name)(y) if name else y

    return conv


def _pool(count: int, taps: list[Any], settings: Settings) -> Formula:
    inputs, outputs = (torch.cat(side) for side in zip(*taps, strict=True))
    return lambda X: _joined(X[inputs], outputs, count, settings["mode"])


_OVER_TENSORS = {
    "spmm": _spmm,
    "sddmm": _sddmm,
    "softmax": _softmax,
    "attention": _attention,
    "gat": _gat,
    "rgcn": _rgcn,
    "rope": _rope,
}
