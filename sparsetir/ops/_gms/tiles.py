"""Arranges edges into the tiles that the gather-matmul-scatter walks."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from sparsetir.formats._padding import Runs, taken
from sparsetir.ops._gms.settings import Settings
from sparsetir.runtime.arrays import frozen

# Rows are cut at this many sources where atomics can join the pieces.
LONGEST_ROW = 32
_GPU_SPAN, _CPU_SPAN = 128, 2048
_LEAST_PARTS_PER_CORE = 4
# Each relation pads its last tile in each part, so a part should give it this many.
_TILES_PER_RELATION = 4


def span_for(n_out: int, rows_per_relation: float, settings: Settings) -> int:
    """The output rows in a part: few enough to stay in the cache and to keep all cores busy."""
    if settings.is_atomic:
        return max(n_out, 1)
    if settings.options.on_gpu:
        return _GPU_SPAN
    well_filled = int(rows_per_relation / settings.height / _TILES_PER_RELATION)
    parts = max(min(n_out // _CPU_SPAN, well_filled), _LEAST_PARTS_PER_CORE * (os.cpu_count() or 1))
    return max(-(-n_out // parts), 64)


def edge_tiles(
    src: np.ndarray,
    dst: np.ndarray,
    rel: np.ndarray,
    n_in: int,
    n_out: int,
    relations: int,
    settings: Settings,
) -> dict[str, Any]:
    """The kernel's structure. The edges of one relation into one node make one row."""
    idtype, height = settings.idtype, settings.height
    span = span_for(n_out, src.size / relations / 2, settings)
    parts = -(-n_out // span)
    part, row = np.divmod(dst.astype(np.int64), span)
    keys = (part * relations + rel.astype(np.int64)) * span + row
    edges = np.argsort(keys, kind="stable").astype(idtype)
    keys = keys[edges]
    rows = runs_of(keys, idtype)
    if settings.is_atomic:
        rows = rows.cut(LONGEST_ROW)
    # As in ELL3D, a tile takes rows of like length: warps get even work, and branches a pattern.
    rows = rows.where(np.lexsort((np.minimum(rows.lengths, LONGEST_ROW), rows.rows // span)))
    tiles = runs_of(rows.rows // span, idtype).cut(height)
    members = tiles.padded(height)
    slots = replace(
        rows.where(np.maximum(members, 0).ravel()), lengths=taken(rows.lengths, members).ravel()
    )
    starts, positions = slots.packed()
    edges = taken(edges, positions)
    arrays = {
        "tile_starts": np.searchsorted(tiles.rows // relations, np.arange(parts + 1)),
        "relations": tiles.rows % relations,
        "rows": taken(rows.rows % span, members, missing=span).ravel(),
        "source_starts": starts,
        "sources": taken(src, edges),
        "edges": edges,
    }
    sizes = {"n_in": n_in, "n_out": n_out, "n_relations": relations, "n_tiles": len(tiles)}
    sizes |= {"n_sources": src.size, "n_parts": parts, "span": span}
    return {name: frozen(array, idtype) for name, array in arrays.items()} | sizes


def runs_of(keys: np.ndarray, idtype: str) -> Runs:
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return Runs(
        keys[starts], starts.astype(idtype), np.diff(starts, append=keys.size).astype(idtype)
    )


def used(structure: dict[str, Any], kernel: Any) -> dict[str, Any]:
    """The arguments that this variant of the kernel takes."""
    signature = kernel.signature
    known = {*signature.scalars, *(buffer.handle for buffer in signature.buffers.values())}
    return {name: value for name, value in structure.items() if name in known}
