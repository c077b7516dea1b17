"""A profile as a table."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparsetir.sim._profile import Counts, LaunchProfile, Profile, Traffic

_HEADER = ("buffer", "access", "requests", "accesses", "sectors", "efficiency", "widths")
_ALIGNMENTS = "<<>>>><"


def format_profile(profile: Profile) -> str:
    parts = [format_launch(launch) for launch in profile.launches]
    if len(parts) != 1:
        parts.append(_format_counts(f"{len(parts)} launches in all", profile))
    return "\n\n".join(parts)


def format_launch(launch: LaunchProfile) -> str:
    return _format_counts(f"{launch.kernel}: grid {launch.grid}, block {launch.block}", launch)


def _format_counts(title: str, counts: Counts) -> str:
    rows = [
        _row(name, access, traffic)
        for name, of in [*counts.buffers.items(), ("(all)", counts)]
        for access, traffic in [("load", of.loads), ("store", of.stores), ("atomic", of.atomics)]
        if traffic.requests
    ]
    work = counts.work
    lines = [
        *(_table([_HEADER, *rows]) if rows else []),
        f"shared requests: {counts.shared_requests:,}; bank conflicts: {counts.bank_conflicts:,}; "
        f"mma operations: {counts.mma_operations:,}",
        f"warps: {work.warps:,}; work of the busiest: {work.busiest:,}; mean: {work.mean:,.1f}; "
        f"imbalance: {work.imbalance:.2f}",
    ]
    return "\n  ".join([title, *lines])


def _row(name: str, access: str, traffic: Traffic) -> tuple[str, ...]:
    numbers = [f"{count:,}" for count in (traffic.requests, traffic.accesses, traffic.sectors)]
    widths = ", ".join(f"{count:,} x {width} B" for width, count in traffic.widths.items())
    return (name, access, *numbers, f"{traffic.efficiency:.1%}", widths)


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(_ALIGNMENTS, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
