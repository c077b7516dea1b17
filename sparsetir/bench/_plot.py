"""Draws a benchmark's results."""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from sparsetir.bench._record import writing
from sparsetir.bench._results import OURS, Row
from sparsetir.errors import InputError, ToolchainError

_SUFFIXES = (".png", ".svg", ".pdf")
_INCHES_PER_BAR = 0.19
# The share of a case's height that its bars fill.
_FILL = 0.8


def require_plottable(path: str, target: str) -> None:
    if target == "cuda-sim":
        raise InputError("--plot draws times, and cuda-sim measures none")
    if os.path.splitext(path)[1].lower() not in _SUFFIXES:
        raise InputError(f"--plot takes a name that ends in {', '.join(_SUFFIXES)}, not {path!r}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ToolchainError("--plot needs matplotlib. Run: pip install matplotlib") from None


def save_plot(path: str, heading: str, tables: Mapping[str, Sequence[Row]]) -> None:
    """One panel for each table."""
    names = list(dict.fromkeys(n for rows in tables.values() for row in rows for n in row.seconds))
    heights = [1 + len(rows) * (len(names) + 1) * _INCHES_PER_BAR for rows in tables.values()]
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(9, 0.5 + sum(heights)), layout="constrained"
    )
    figure.suptitle(heading)
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, tables.items(), strict=True):
        _draw(panel, rows, names)
        panel.set_title(title)
    with writing(path):
        figure.savefig(path, dpi=150)


def _draw(panel: Any, rows: Sequence[Row], names: Sequence[str]) -> None:
    for number, name in enumerate(names):
        height = _FILL / len(names)
        timed = {at: row for at, row in enumerate(rows) if name in row.seconds}
        if not timed:
            continue
        places = [at + (number + 0.5) * height - _FILL / 2 for at in timed]
        speeds = [_baseline(row) / row.seconds[name] for row in timed.values()]
        bars = panel.barh(places, speeds, height, label=name, color=f"C{number}")
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    # A dollar sign in a file's name would start a formula.
    panel.set_yticks(range(len(rows)), [_caption(row) for row in rows], parse_math=False)
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.axvline(1, color="grey", linewidth=0.8, zorder=0)
    panel.margins(x=0.08)
    has_peers = any(row.has_peers for row in rows)
    panel.set_xlabel("Speed over the fastest peer's" if has_peers else "No peer ran")
    panel.spines[["top", "right"]].set_visible(False)
    if any(row.seconds for row in rows):
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _baseline(row: Row) -> float:
    return row.seconds[OURS] * (row.speedup if row.has_peers else 1)


def _caption(row: Row) -> str:
    caption = ", ".join(map(str, row.short_labels.values()))
    return f"{caption} (FAILED)" if row.mismatch else caption
