"""The folder's command: compiles in the background, and takes the cases in turn."""

import argparse
import os
import platform
import signal
import sys
import time
import zipfile
from concurrent import futures
from pathlib import Path

from sparsetir._toolchain.compilers import find_cuda_tool, find_cxx, tool_version
from sparsetir.bench._bundle import ARCHIVE, FFI, executors
from sparsetir.bench._bundle.report import Report
from sparsetir.bench._bundle.worker import Worker
from sparsetir.errors import InputError, SparseTIRError
from sparsetir.runtime import archive
from sparsetir.runtime.archive import Json

_EXIT_WRONG, _EXIT_ERROR, _EXIT_CUT_SHORT = 1, 2, 3
_BUDGET_SECONDS, _TRIAL_SECONDS = 420, 90
_MOST_COMPILERS = 32


def main(folder: Path) -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.check_only:
        # compute-sanitizer sees an overrun only if each tensor is an allocation of its own.
        os.environ.setdefault("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    try:
        entries = _selected(folder, options)
        report = Report(options.json, entries)
        report.save()
        _Run(folder, options, report).through(entries)
    except SparseTIRError as error:
        print(f"error: {error}", file=sys.stderr)
        return _EXIT_ERROR
    report.print_summary()
    if report.counts["wrong"] or report.counts["failed"]:
        return _EXIT_WRONG
    return _EXIT_CUT_SHORT if report.counts["skipped"] else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Check sparsetir's CUDA kernels, and time them beside torch.",
        epilog="The exit status is 1 if a kernel is wrong or fails, 2 if the run cannot start, "
        "and 3 if it is cut short.",
    )
    add = parser.add_argument
    add("--check-only", action="store_true", help="run only the small cases, which are not timed")
    add("--simulate", action="store_true", help="run the small cases on the CPU; needs g++")
    add("--only", action="append", metavar="NAME", help="run the cases whose names contain this")
    add("--json", type=Path, default="results.json", metavar="F", help="default: %(default)s")
    add(
        "--budget",
        type=int,
        default=_BUDGET_SECONDS,
        metavar="SECONDS",
        help="default: %(default)s",
    )
    return parser


def _selected(folder: Path, options: argparse.Namespace) -> list[Json]:
    with archive.reading(folder / ARCHIVE) as reader:
        entries = reader.manifest["cases"]
    if options.check_only or options.simulate:
        entries = [entry for entry in entries if not entry["case"]["is_large"]]
    names = [entry["name"] for entry in entries]
    for part in options.only or ():
        if not any(part in name for name in names):
            raise InputError(f"no case has {part!r} in its name. They are: {', '.join(names)}")
    return [x for x in entries if any(part in x["name"] for part in options.only or [""])]


def _sources_of(variant: Json) -> list[str]:
    """As members of the archive."""
    return [step["kernel"]["source"] for step in variant.get("recording", {}).get("steps", ())]


class _Run:
    def __init__(self, folder: Path, options: argparse.Namespace, report: Report) -> None:
        self._folder, self._report = folder, report
        self._deadline = time.monotonic() + options.budget
        self._compiler = find_cxx() if options.simulate else find_cuda_tool("nvcc")
        self._worker = Worker(folder, options.simulate)
        self._pool = futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
        self._libraries: dict[str, futures.Future[Path]] = {}

    def through(self, entries: list[Json]) -> None:
        try:
            self._start(entries)
            for entry, case in zip(entries, self._report.cases, strict=True):
                try:
                    self._take(entry, case)
                finally:
                    self._report.print_case(case)
        except TimeoutError:
            print("The budget is spent.")
        except KeyboardInterrupt:
            self._worker.stop(0)
        finally:
            self._report.save()
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._worker.stop()

    def _start(self, entries: list[Json]) -> None:
        self._seconds_left()
        self._worker.start()
        machine = self._worker.machine
        versions = {"python": platform.python_version(), "compiler": tool_version(self._compiler)}
        self._report.machine = machine | versions
        members = [x for entry in entries for each in entry["variants"] for x in _sources_of(each)]
        with zipfile.ZipFile(self._folder / ARCHIVE) as stored:
            for member in dict.fromkeys(members):
                task = (stored.read(member).decode(), machine["arch"], self._folder / FFI)
                self._libraries[member] = self._pool.submit(executors.compiled, *task)
        sizes = f"{len(entries)} cases, {len(self._libraries)} CUDA files"
        print(f"{machine['gpu']}, torch {machine['torch']}: {sizes}", flush=True)

    def _take(self, entry: Json, case: Json) -> None:
        if entry["case"]["is_large"]:
            # Nothing is timed while compilers keep the host busy.
            futures.wait(self._libraries.values(), self._seconds_left())
        for number, variant in enumerate(entry["variants"]):
            if cause := variant.get("error") or self._compile_error(variant):
                case["variants"][number] |= {"status": "failed", "error": cause}
            else:
                case["variants"][number] |= self._ask("variant", entry, number)
            self._report.save()
        if entry["case"]["is_large"]:
            case["peer"] = self._ask("peer", entry)

    def _compile_error(self, variant: Json) -> str | None:
        for member in _sources_of(variant):
            if error := self._libraries[member].exception(self._seconds_left()):
                return str(error)
        return None

    def _ask(self, method: str, *args: object) -> Json:
        answer = self._worker.ask(min(self._seconds_left(), _TRIAL_SECONDS), method, *args)
        if answer["status"] == "failed":
            # A trial that the budget cut off counts as skipped.
            self._seconds_left()
        return answer

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left
