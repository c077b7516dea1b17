"""Lays out a benchmark's results."""

import math
import statistics
from collections.abc import Sequence

from sparsetir.bench._results import OURS, Row


def format_times(rows: Sequence[Row], markdown: bool) -> str:
    timed = [row for row in rows if row.seconds]
    compared = [row for row in timed if row.has_peers]
    labels = dict.fromkeys(heading for row in rows for heading in row.labels)
    headings = [*labels, "check", *dict.fromkeys(n for row in timed for n in row.seconds)]
    if compared:
        headings.append("speedup")
    lines = _grid(headings, [_time_cells(row) for row in rows], markdown)
    if timed:
        ratios = " In brackets is a peer's time over ours." if compared else ""
        lines += ["", f"Times are medians, in milliseconds.{ratios}"]
    # A mean over only the cases that passed would flatter.
    if len(compared) == len(rows):
        speedups = [row.speedup for row in rows]
        lines.append(
            f"Speedup over the fastest peer: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, minimum {min(speedups):.2f}x."
        )
    return "\n".join(lines)


def format_costs(rows: Sequence[Row], markdown: bool) -> str:
    """How near each case is to the machine's limits, and what its plan costs. May be empty."""
    rows = [row for row in rows if row.seconds and (row.limits or row.setup)]
    if not rows:
        return ""
    cells = [_cost_cells(row) for row in rows]
    lines = [*_grid(list(dict.fromkeys(key for row in cells for key in row)), cells, markdown), ""]
    if limits := rows[0].limits:
        lines.append(
            f"The limits measured here are {_digits(limits.bytes_per_second / 1e9)} GB/s in a "
            f"copy and {_digits(limits.flops_per_second / 1e9)} GFLOP/s in a dense product."
        )
    if any("payback" in row for row in cells):
        lines.append(
            "Payback is the number of calls that win back planning from the fastest peer; "
            "+compile adds compiling."
        )
    return "\n".join(lines).rstrip()


def _grid(headings: list[str], rows: Sequence[dict[str, str]], markdown: bool) -> list[str]:
    grid = [headings, *([row.get(heading, "-") for heading in headings] for row in rows)]
    if markdown:
        head, *body = ("| " + " | ".join(x.replace("|", "\\|") for x in row) + " |" for row in grid)
        return [head, "|---|" + "--:|" * (len(headings) - 1), *body]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in grid
    ]


def _time_cells(row: Row) -> dict[str, str]:
    cells = {heading: _label(label) for heading, label in row.labels.items()}
    cells["check"] = "FAILED" if row.mismatch else row.status
    for name, time in row.seconds.items():
        ratio = "" if name == OURS else f" ({_digits(row.ratios[name])}x)"
        cells[name] = _digits(time * 1e3) + ratio
    if row.has_peers:
        cells["speedup"] = f"{row.speedup:.2f}x"
    return cells


def _cost_cells(row: Row) -> dict[str, str]:
    cells = {heading: _label(label) for heading, label in row.short_labels.items()}
    if row.format:
        cells["format"] = row.format
    if row.work and row.bound:
        limit, share = row.bound
        cells["GB/s"] = _digits(row.work.bytes / row.seconds[OURS] / 1e9)
        cells["GFLOP/s"] = _digits(row.work.flops / row.seconds[OURS] / 1e9)
        cells |= {"limit": limit, "share": f"{share:.1%}"}
    if row.setup:
        cells["plan ms"] = _digits(row.setup.plan_seconds * 1e3)
        cells["compile ms"] = f"{row.setup.compile_seconds * 1e3:.0f}"
        cells["cache"] = "warm" if row.setup.is_cache_warm else "cold"
        for heading, calls in zip(("payback", "+compile"), row.payback, strict=False):
            cells[heading] = "never" if calls is None else f"{calls:,}"
    return cells


def _label(label: str | int) -> str:
    return f"{label:,}" if isinstance(label, int) else label


def _digits(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
