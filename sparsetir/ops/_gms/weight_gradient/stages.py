"""Arranges rows into the stages and chunks that the weight gradient walks."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsetir.formats._padding import taken
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._gms.tiles import LONGEST_ROW, runs_of
from sparsetir.ops._gms.weight_gradient.patches import patches_of
from sparsetir.runtime.arrays import frozen

STAGE_ROWS = 32
# The patches of all chunks together. A fixed count gives the same sums on any number of cores.
_CPU_TASKS, _GPU_TASKS = 64, 1024
_LEAST_STAGES_PER_CHUNK = 4


def pair_stages(
    src: np.ndarray, dst: np.ndarray, rel: np.ndarray, n_in: int, n_out: int, idtype: str
) -> dict[str, Any]:
    """For rows of one source each, sorted by relation. Padding lies past the end of its array."""
    stages = runs_of(rel, idtype).cut(STAGE_ROWS)
    members = stages.padded(STAGE_ROWS).ravel()
    arrays = {
        "relations": stages.rows,
        "rows": taken(dst, members, missing=n_out),
        "sources": taken(src, members, missing=n_in),
    }
    sizes = {"n_in": n_in, "n_out": n_out, "n_sources": 0}
    return {name: frozen(array, idtype) for name, array in arrays.items()} | sizes


def edge_stages(
    src: np.ndarray, dst: np.ndarray, rel: np.ndarray, nodes: int, settings: Settings
) -> dict[str, Any]:
    """The edges of one relation into one node make one row."""
    idtype, keys = settings.idtype, rel.astype(np.int64) * nodes + dst
    edges = np.argsort(keys, kind="stable").astype(idtype)
    rows = runs_of(keys[edges], idtype)
    if settings.options.on_gpu:
        rows = rows.cut(LONGEST_ROW)
    rows = rows.where(np.lexsort((np.minimum(rows.lengths, LONGEST_ROW), rows.rows // nodes)))
    stages = runs_of(rows.rows // nodes, idtype).cut(STAGE_ROWS)
    members = stages.padded(STAGE_ROWS).ravel()
    slots = replace(rows.where(np.maximum(members, 0)), lengths=taken(rows.lengths, members))
    starts, positions = slots.packed()
    edges = taken(edges, positions)
    arrays = {
        "relations": stages.rows,
        "rows": taken(rows.rows % nodes, members, missing=nodes),
        "source_starts": starts,
        "sources": taken(src, edges),
        "edges": edges,
    }
    sizes = {"n_in": nodes, "n_out": nodes, "n_sources": src.size}
    return {name: frozen(array, idtype) for name, array in arrays.items()} | sizes


def chunked(stages: dict[str, Any], relations: int, settings: Settings) -> dict[str, Any]:
    """The kernel's structure."""
    owners, idtype = stages["relations"], settings.idtype
    tasks = _GPU_TASKS if settings.options.on_gpu else _CPU_TASKS
    length = max(owners.size * patches_of(settings) // tasks, _LEAST_STAGES_PER_CHUNK)
    chunks = runs_of(owners, idtype).cut(min(length, max(owners.size, 1)))
    arrays = {
        "stage_starts": np.append(chunks.starts, owners.size),
        "chunk_starts": np.searchsorted(chunks.rows, np.arange(relations + 1)),
        "chunks": np.arange(len(chunks)),
    }
    sizes = {"n_relations": relations, "n_stages": owners.size, "n_chunks": len(chunks)}
    return stages | {name: frozen(array, idtype) for name, array in arrays.items()} | sizes
