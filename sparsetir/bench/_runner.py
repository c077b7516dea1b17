"""Checks and times an operator's cases, and prints the outcome."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from sparsetir.bench._case import Case
from sparsetir.bench._device import Device
from sparsetir.bench._limits import Limits, measure_limits
from sparsetir.bench._plot import require_plottable, save_plot
from sparsetir.bench._record import require_writable, save_record
from sparsetir.bench._results import OURS, Row
from sparsetir.bench._table import format_costs, format_times
from sparsetir.bench._timing import median_seconds

CaseSource = Callable[[Sequence[str], Sequence[int], Device], Iterable[Case]]


@dataclass(frozen=True)
class Options:
    dtype: str = "float32"
    tune: bool = False
    json: str | None = None
    plot: str | None = None


def run_benchmark(
    operator: str,
    cases: CaseSource,
    files: Sequence[str],
    feats: Sequence[int],
    target: str,
    options: Options | None = None,
) -> bool:
    """Prints the tables, saves what is asked for, and returns whether every result was right."""
    options = options or Options()
    if options.plot is not None:
        require_plottable(options.plot, target)
    require_writable([path for path in (options.json, options.plot) if path is not None], files)
    device = replace(Device.open(target), dtype=options.dtype, tune=options.tune)
    rows, notes = _measure_all(cases(files, feats, device), device)

    heading = f"{operator} in {device.dtype} on {target}; {device.description}"
    tables = {row.title: [other for other in rows if other.title == row.title] for row in rows}
    sections = [heading]
    for title, table in tables.items():
        sections += [title, format_times(table), format_costs(table)]
    print(*filter(None, [*sections, "\n".join(notes)]), sep="\n\n", flush=True)
    failures = [row for row in rows if row.mismatch]
    for row in failures:
        print(f"sparsetir: check failed: {_describe(row.labels)}: {row.mismatch}", file=sys.stderr)
    if options.json is not None:
        save_record(options.json, operator, device, rows, notes)
    if options.plot is not None:
        save_plot(options.plot, heading, tables)
    return not failures


def _measure_all(cases: Iterable[Case], device: Device) -> tuple[list[Row], list[str]]:
    limits = functools.cache(lambda: measure_limits(device))
    rows, notes = [], []
    try:
        for case in cases:
            _show_progress(f"running {_describe(case.labels)}")
            rows.append(_measure(case, device, limits))
            notes += case.notes
            notes += [
                f"{n} is timed, but its result fails the check." for n in rows[-1].wrong_peers
            ]
            _show_progress("")
    except getattr(device.torch, "OutOfMemoryError", ()) as error:
        raise MemoryError(str(error)) from None
    finally:
        _show_progress("")
    if device.tune and any(row.setup for row in rows):
        notes.append("The compile time includes tuning.")
    return rows, list(dict.fromkeys(notes))


def _measure(case: Case, device: Device, limits: Callable[[], Limits]) -> Row:
    mismatch = case.reference.mismatch((case.proof or case.ours)())
    row = Row(case.title, case.labels, mismatch, case.format)
    if mismatch or device.is_simulated:
        return row
    contenders = {OURS: [case.ours], **case.peers}
    calls = list(chain(*contenders.values()))
    if device.is_gpu and case.proof is None:
        times = median_seconds(calls, device.kernel_seconds, most_repeats=1)
    else:
        times = median_seconds(calls, device.seconds)
    medians = dict(zip(calls, times, strict=True))
    return replace(
        row,
        seconds={name: min(map(medians.__getitem__, ways)) for name, ways in contenders.items()},
        wrong_peers=_wrong_peers(case),
        work=case.work,
        limits=limits() if case.work else None,
        setup=case.setup,
    )


def _wrong_peers(case: Case) -> tuple[str, ...]:
    """A peer that is wrong keeps its time, since dropping it would flatter."""
    return tuple(
        name
        for name, variants in case.peers.items()
        if case.proof is None and any(case.reference.mismatch(call()) for call in variants)
    )


def _describe(labels: dict[str, str | int]) -> str:
    return ", ".join(f"{heading} {label}" for heading, label in labels.items())


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
