"""Plans each variant of a case, and records its kernel calls."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from sparsetir import ops
from sparsetir.bench._bundle.cases import Case
from sparsetir.bench._bundle.structures import Structure, generate
from sparsetir.formats._entries import entries_of
from sparsetir.ops import _gat
from sparsetir.ops._options import options_of
from sparsetir.ops._recording import example_of, record
from sparsetir.runtime import arrays
from sparsetir.runtime.replay import Recording, Slot

_TARGET = "cuda-sim"
_OVER_MATRICES = {"spmm": ops.SpMM, "sddmm": ops.SDDMM, "attention": ops.SparseAttention}
_OVER_GRIDS = {"conv": ops.SparseConv, "pool": ops.SparsePool}


def variants_of(case: Case) -> list[dict[str, Any]]:
    """Those that the case lists, and candidates from all over the tuner's list."""
    offered = _planned(case, {})._candidates() if case.candidates else []
    offered = [each for each in offered if each not in case.variants]
    picks = np.linspace(0, len(offered) - 1, min(case.candidates, len(offered)))
    variants = [*case.variants, *(offered[round(pick)] for pick in picks)]
    return list({json.dumps(each, sort_keys=True): each for each in variants}.values())


def recorded(case: Case, variant: dict[str, Any]) -> tuple[Recording, str | None]:
    """Also gives the format that the plan keeps.

    A backward pass takes the gradient of each result last, and gives each input's last.
    """
    if case.operator == "gat":
        return _recorded_gat(case), None
    plan = _planned(case, variant)
    slots = plan._slots()[: None if case.all_inputs else len(plan._inputs) - plan._optional_inputs]
    slots = [_closed(slot, slot.least_rows or case.settings.get("heads", 0)) for slot in slots]
    if case.backward:
        slots.append(Slot("grad", *plan._results(*map(example_of, slots))[0]))

    def run(*given: Any) -> list[Any]:
        twin = _planned(case, variant)
        if not case.backward:
            return [twin(*given)]
        *inputs, grad = given
        results = twin._forward(*inputs)
        kept = [results[k] for k in twin._kept]
        return [results[0], *twin._backward(grad, inputs, kept, [True] * len(inputs))]

    return record(run, slots), getattr(plan, "format", None)


def _closed(slot: Slot, extent: int) -> Slot:
    return slot._replace(shape=tuple(extent if n is None else n for n in slot.shape))


def _planned(case: Case, variant: dict[str, Any]) -> Any:
    given = generate(case.structure, case.is_large)
    config = {name: x for name, x in variant.items() if name not in ("format", "deterministic")}
    own = {name: x for name, x in variant.items() if name not in config}
    common = {"dtype": case.dtype, "target": _TARGET, "config": config, **own}
    if case.operator == "softmax":
        return ops.EdgeSoftmax(_matrix(given), **common)
    keywords = case.settings | common
    if case.operator in _OVER_MATRICES:
        return _OVER_MATRICES[case.operator](_matrix(given), **keywords)
    if case.operator in _OVER_GRIDS:
        return _OVER_GRIDS[case.operator](given["coords"], given["shape"].tolist(), **keywords)
    if case.operator == "rope":
        return ops.RoPE(given["indptr"], **keywords)
    return ops.RGCN(given["src"], given["dst"], given["rel"], *given["sizes"].tolist(), **keywords)


def _matrix(given: Structure) -> csr_array:
    size = int(given["size"])
    indptr = np.searchsorted(given["rows"], np.arange(size + 1)).astype(np.int32)
    return csr_array((given["values"], given["cols"].astype(np.int32), indptr), (size, size))


def _recorded_gat(case: Case) -> Recording:
    """With all inputs, it has a bias and dropout, and its weights are a second result."""
    entries = entries_of(_matrix(generate(case.structure, case.is_large)))[0]
    edges = _gat.Edges(entries, np.arange(entries.nnz), entries.nnz, True)
    heads, channels, is_full = case.settings["heads"], case.settings["channels"], case.all_inputs
    options, slope = options_of(case.dtype, _TARGET, False), case.settings["slope"]
    settings = _gat.Settings(heads, channels, options, edges.idtype, is_full, is_full, is_full)
    features = Slot("x", (entries.shape[0], heads, channels), case.dtype)
    per_node = Slot("per node", (entries.shape[0], heads), options.accumulator)
    per_edge = Slot("per edge", (entries.nnz, heads), options.accumulator)
    slots = [features, per_node, per_node, *[per_edge] * 2 * is_full]

    def run(*given: Any) -> Sequence[Any]:
        plan = _gat.GraphAttention(edges, settings, _TARGET)
        inputs, grads = _gat.Inputs(*given[: len(slots)]), list(given[len(slots) :])
        y, peaks, totals = plan.forward(inputs, slope)
        shown = [plan.weights(inputs, peaks, totals, slope)] if is_full else []
        found: Sequence[Any] = ()
        if case.backward:
            found = plan.backward(grads, inputs, [y, peaks, totals, *shown], slope)[: 3 + is_full]
        return [_with_spare_rows(array) for array in (y, *shown, *found)]

    grads = [slot._replace(name="grad") for slot in (features, *[per_edge] * is_full)]
    return record(run, slots + grads * case.backward)


def _with_spare_rows(array: Any) -> np.ndarray:
    """A result is the first rows of an array, in which the parts of hubs follow."""
    rows = (array.base.nbytes - arrays.ALIGNMENT) // array[0].nbytes
    return np.ndarray(
        (rows, *array.shape[1:]),
        array.dtype,
        array.base,
        arrays.address_of(array) - arrays.address_of(array.base),
    )
