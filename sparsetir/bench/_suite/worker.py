"""Keeps the trials in a process of their own, which a crash or a hang costs only one result."""

import contextlib
import multiprocessing
from typing import Any

from sparsetir.bench._results import Row
from sparsetir.bench._suite.jobs import Job, row_of

_EXIT_SECONDS = 10


class Worker:
    """Takes the arguments of `Trials`."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        self._process: Any = None

    def run(self, job: Job, number: int, seconds: float) -> Row:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((job, number))
            if not self._pipe.poll(seconds):
                self.stop(0)
                return row_of(job, number, "failed", f"there was no answer within {seconds:.0f} s")
            row = self._pipe.recv()
        except (EOFError, OSError):
            return row_of(job, number, "failed", f"the process ended with status {self.stop()}")
        # After a kernel's fault, CUDA refuses all further work of the process.
        if row.status == "failed":
            self.stop()
        return row

    def stop(self, patience: float = _EXIT_SECONDS) -> int | None:
        """Gives the exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        process.join(patience)
        process.kill()
        process.join(_EXIT_SECONDS)
        return process.exitcode


def _serve(pipe: Any, *arguments: Any) -> None:
    from sparsetir.bench._suite.trial import Trials

    trials = Trials(*arguments)
    while task := pipe.recv():
        pipe.send(trials.run(*task))
