"""The suite's command. Small cases run side by side, and then large ones one at a time."""

import argparse
import collections
import contextlib
import os
import signal
import sys
import threading
import time
import zipfile
from concurrent import futures
from pathlib import Path

from sparsetir._toolchain.compilers import find_cuda_tool, find_cxx
from sparsetir.backend.cuda.executors import GpuExecutor, choose_arch
from sparsetir.bench._device import Device
from sparsetir.bench._machine import usable_cores
from sparsetir.bench._record import save_record
from sparsetir.bench._runner import print_fault, print_tables
from sparsetir.bench._suite import ARCHIVE
from sparsetir.bench._suite.jobs import Job, all_jobs, row_of
from sparsetir.bench._suite.worker import Worker
from sparsetir.errors import InputError, SparseTIRError
from sparsetir.runtime import archive

_EXIT_WRONG, _EXIT_ERROR, _EXIT_CUT_SHORT = 1, 2, 3
_BUDGET_SECONDS, _TRIAL_SECONDS = 420, 150
# Each takes about half a gigabyte of the GPU's memory, and more of the host's.
_MOST_WORKERS = 8


def main(folder: Path | None) -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.check_only:
        # compute-sanitizer sees an overrun only if each tensor is an allocation of its own.
        os.environ.setdefault("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    try:
        run = _Run(_selected(folder, options), folder, options)
        run.through()
    except SparseTIRError as error:
        print(f"error: {error}", file=sys.stderr)
        return _EXIT_ERROR
    print_tables(run.device.description, [row for row in run.rows if row.seconds])
    counts = collections.Counter(row.status for row in run.rows)
    summary = ", ".join(f"{counts[x]} {x}" for x in ("ok", "wrong", "failed", "skipped"))
    print(f"\n{summary}. Saved {options.json}")
    if counts["wrong"] or counts["failed"]:
        return _EXIT_WRONG
    return _EXIT_CUT_SHORT if counts["skipped"] else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Check sparsetir's CUDA kernels, and time them beside torch.",
        epilog="The exit status is 1 if a kernel is wrong or fails, 2 if the run cannot start, "
        "and 3 if it is cut short.",
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--check-only", action="store_true", help="run only the small cases, which are not timed")
    add("--simulate", action="store_true", help="run the small cases on the CPU; needs g++")
    add("--only", action="append", metavar="NAME", help="run the cases whose names contain this")
    add("--json", default="results.json", metavar="F", help=default)
    add("--budget", type=int, default=_BUDGET_SECONDS, metavar="SECONDS", help=default)
    add(
        "--workers", type=int, default=min(usable_cores(), _MOST_WORKERS), metavar="N", help=default
    )
    add("--no-poison", action="store_true", help="leave new memory unwritten, for initcheck")
    return parser


def _selected(folder: Path | None, options: argparse.Namespace) -> list[Job]:
    jobs = all_jobs()
    if folder is not None:
        with archive.reading(folder / ARCHIVE) as reader:
            jobs = [Job(**stored["job"]) for stored in reader.manifest["jobs"]]
    if options.check_only or options.simulate:
        jobs = [job for job in jobs if not job.is_large]
    names = [job.name for job in jobs]
    for part in options.only or ():
        if not any(part in name for name in names):
            raise InputError(f"no case has {part!r} in its name. They are: {', '.join(names)}")
    return [job for job in jobs if any(part in job.name for part in options.only or [""])]


class _Run:
    """Every variant has a row from the start, which is "skipped" until it has run."""

    def __init__(self, jobs: list[Job], folder: Path | None, options: argparse.Namespace) -> None:
        self._deadline, self._json = time.monotonic() + options.budget, options.json
        self.device = Device.open("cuda-sim" if options.simulate else "cuda")
        _ = find_cxx(), options.simulate or find_cuda_tool("nvcc")
        self._tasks = [(job, number) for job in jobs for number in range(len(job.choices))]
        self.rows, self._lock = [row_of(*task, "skipped") for task in self._tasks], threading.Lock()
        self._folder = folder
        arguments = folder, self.device.target, not options.no_poison
        self._workers = [Worker(*arguments) for _ in range(max(options.workers, 1))]

    def through(self) -> None:
        save_record(self._json, "suite", self.device, self.rows)
        small, large = (
            collections.deque(k for k, (job, _) in enumerate(self._tasks) if job.is_large == size)
            for size in (False, True)
        )
        with futures.ThreadPoolExecutor(len(self._workers)) as pool:
            try:
                list(pool.map(lambda worker: self._drain(small, worker), self._workers))
                list(
                    pool.map(self._compile, self._sources({self._tasks[k][0].name for k in large}))
                )
                # Nothing else runs while a case is timed.
                self._drain(large, self._workers[0])
            except KeyboardInterrupt:
                pass
            finally:
                self._deadline = 0
                for worker in self._workers:
                    worker.stop(0)

    def _sources(self, names: set[str]) -> set[str]:
        """Of these jobs' kernels, if they are recorded."""
        if self._folder is None:
            return set()
        with archive.reading(self._folder / ARCHIVE) as reader:
            jobs = [x for x in reader.manifest["jobs"] if Job(**x["job"]).name in names]
        recordings = (each.get("recording") for job in jobs for each in job["variants"])
        members = {step["kernel"]["source"] for x in recordings if x for step in x["steps"]}
        with zipfile.ZipFile(self._folder / ARCHIVE) as stored:
            return {stored.read(member).decode() for member in members}

    def _compile(self, source: str) -> None:
        """Fills the cache. A fault shows again in the kernel's own case."""
        if time.monotonic() < self._deadline:
            with contextlib.suppress(SparseTIRError):
                GpuExecutor(source, choose_arch(None, True))

    def _drain(self, queue: collections.deque[int], worker: Worker) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            with self._lock:
                if not queue:
                    break
                at = queue.popleft()
            row = worker.run(*self._tasks[at], min(left, _TRIAL_SECONDS))
            # A trial that the budget cut off counts as skipped.
            if row.status != "failed" or time.monotonic() < self._deadline:
                with self._lock:
                    self.rows[at] = row
                    print_fault(row)
                    save_record(self._json, "suite", self.device, self.rows)
        worker.stop()
