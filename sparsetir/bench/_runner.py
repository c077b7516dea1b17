"""Checks and times an operator's cases, and prints the outcome."""

import sys
from collections.abc import Callable, Iterable, Sequence

from sparsetir.bench._case import Case
from sparsetir.bench._device import Device
from sparsetir.bench._table import OURS, Row, format_table
from sparsetir.bench._timing import median_seconds

CaseSource = Callable[[Sequence[str], Sequence[int], Device], Iterable[Case]]


def run_benchmark(
    operator: str, cases: CaseSource, files: Sequence[str], feats: Sequence[int], target: str
) -> bool:
    """Prints the table, and returns whether every result was right."""
    device = Device.open(target)
    tables: dict[str, list[Row]] = {}
    notes: list[str] = []
    try:
        for case in cases(files, feats, device):
            _show_progress(f"running {_describe(case.labels)}")
            row = _measure(case, device)
            tables.setdefault(case.title, []).append(row)
            notes += case.notes + (_wrong_peers(case, device) if row.seconds else [])
    finally:
        _show_progress("")
    sections = [f"{operator} in float32 on {target}; {device.description}"]
    for title, rows in tables.items():
        sections += [title, format_table(rows)]
    sections.append("\n".join(dict.fromkeys(notes)))
    print(*filter(None, sections), sep="\n\n", flush=True)
    failures = [row for rows in tables.values() for row in rows if row.mismatch]
    for row in failures:
        print(f"sparsetir: check failed: {_describe(row.labels)}: {row.mismatch}", file=sys.stderr)
    return not failures


def _measure(case: Case, device: Device) -> Row:
    mismatch = case.reference.mismatch(device.to_numpy((case.proof or case.ours)()))
    if mismatch or device.is_simulated:
        return Row(case.labels, mismatch)
    contenders = {OURS: [case.ours], **case.peers}
    calls = [call for variants in contenders.values() for call in variants]
    medians = dict(zip(calls, median_seconds(calls, device.seconds), strict=True))
    best = {name: min(medians[call] for call in variants) for name, variants in contenders.items()}
    return Row(case.labels, None, best)


def _wrong_peers(case: Case, device: Device) -> list[str]:
    """A peer that is wrong keeps its time, since dropping it would flatter."""
    return [
        f"{name} is timed, but its result fails the check."
        for name, variants in case.peers.items()
        if case.proof is None
        and any(case.reference.mismatch(device.to_numpy(call())) for call in variants)
    ]


def _describe(labels: dict[str, str | int]) -> str:
    return ", ".join(f"{heading} {label}" for heading, label in labels.items())


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
