"""Checks and times an operator's cases, and prints the outcome."""

import sys
from collections.abc import Callable, Iterable, Sequence

from sparsetir.bench._case import Case
from sparsetir.bench._device import Device
from sparsetir.bench._table import OURS, Row, format_table
from sparsetir.bench._timing import median_seconds

CaseSource = Callable[[Sequence[str], Sequence[int], Device], Iterable[Case]]

_DEFAULT_FEATS = (32, 128, 512)
_DEFAULT_SIMULATED_FEATS = (32,)


def run_benchmark(
    operator: str, cases: CaseSource, files: Sequence[str], feats: Sequence[int] | None, target: str
) -> bool:
    """Prints the table, and returns whether every result was right."""
    device = Device.open(target)
    feats = feats or (_DEFAULT_SIMULATED_FEATS if device.is_simulated else _DEFAULT_FEATS)
    rows = []
    try:
        for case in cases(files, feats, device):
            _show_progress(f"running {_describe(case.labels)}")
            rows.append(_measure(case, device))
    finally:
        _show_progress("")
    print(f"{operator} in float32 on {target}; {device.description}\n")
    print(format_table(rows), flush=True)
    failures = [row for row in rows if row.mismatch]
    for row in failures:
        print(f"sparsetir: check failed: {_describe(row.labels)}: {row.mismatch}", file=sys.stderr)
    return not failures


def _measure(case: Case, device: Device) -> Row:
    mismatch = case.reference.mismatch(device.to_numpy(case.ours()))
    if mismatch or device.is_simulated:
        return Row(case.labels, mismatch)
    contenders = {OURS: [case.ours], **case.peers}
    calls = [call for variants in contenders.values() for call in variants]
    medians = dict(zip(calls, median_seconds(calls, device.seconds), strict=True))
    best = {name: min(medians[call] for call in variants) for name, variants in contenders.items()}
    return Row(case.labels, None, best)


def _describe(labels: dict[str, str | int]) -> str:
    return ", ".join(f"{heading} {label}" for heading, label in labels.items())


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
