"""Lays out a benchmark's results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

OURS = "sparsetir"


@dataclass(frozen=True)
class Row:
    labels: dict[str, str | int]
    mismatch: str | None
    # By contender, ours first. Empty if the case was not timed.
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def has_peers(self) -> bool:
        return len(self.seconds) > 1

    @property
    def speedup(self) -> float:
        fastest_peer = min(time for name, time in self.seconds.items() if name != OURS)
        return fastest_peer / self.seconds[OURS]


def format_table(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if row.seconds]
    headings = [*rows[0].labels, "check"]
    compared = [row for row in timed if row.has_peers]
    headings += dict.fromkeys(name for row in timed for name in row.seconds)
    if compared:
        headings.append("speedup")
    grid = [headings]
    for row in rows:
        cells = _cells(row)
        grid.append([cells.get(heading, "-") for heading in headings])
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in grid
    ]
    if timed:
        lines += ["", "Times are medians, in milliseconds."]
    # A mean over only the cases that passed would flatter.
    if len(compared) == len(rows):
        speedups = [row.speedup for row in rows]
        lines.append(
            f"Speedup over the fastest peer: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, minimum {min(speedups):.2f}x."
        )
    return "\n".join(lines)


def _cells(row: Row) -> dict[str, str]:
    cells = {
        heading: f"{label:,}" if isinstance(label, int) else label
        for heading, label in row.labels.items()
    }
    cells["check"] = "FAILED" if row.mismatch else "ok"
    cells |= {name: _milliseconds(time) for name, time in row.seconds.items()}
    if row.has_peers:
        cells["speedup"] = f"{row.speedup:.2f}x"
    return cells


def _milliseconds(seconds: float) -> str:
    """At least three significant digits, and never an exponent."""
    value = seconds * 1e3
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
