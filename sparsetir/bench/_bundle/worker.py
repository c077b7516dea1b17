"""Keeps the trials in a process of their own, which a crash or a hang costs only one result."""

import multiprocessing
from pathlib import Path
from typing import Any

from sparsetir.errors import SparseTIRError, ToolchainError
from sparsetir.runtime.archive import Json

_START_SECONDS, _EXIT_SECONDS = 120, 10


class Worker:
    def __init__(self, folder: Path, is_simulated: bool) -> None:
        self._arguments = (folder, is_simulated)
        self._process: Any = None
        self.machine: Json = {}

    def start(self, seconds: float = _START_SECONDS) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        theirs.close()
        answer = self._answer(seconds)
        if "error" in answer:
            raise ToolchainError(answer["error"])
        self.machine = answer

    def ask(self, seconds: float, method: str, *args: Any) -> Json:
        """Calls a method of `Trials`, in a new process if the last one has ended."""
        try:
            if self._process is None:
                self.start(seconds)
            self._pipe.send((method, args))
        except (ToolchainError, OSError) as error:
            self.stop()
            return {"status": "failed", "error": str(error)}
        answer = self._answer(seconds)
        if not answer.pop("is_usable", True):
            self.stop()
        return answer

    def stop(self, patience: float = _EXIT_SECONDS) -> int | None:
        """Gives the exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(patience)
        process.kill()
        process.join(_EXIT_SECONDS)
        return process.exitcode

    def _answer(self, seconds: float) -> Json:
        try:
            if self._pipe.poll(max(seconds, 0)):
                return self._pipe.recv()
        except (EOFError, OSError):
            return {"status": "failed", "error": f"the process ended with status {self.stop()}"}
        self.stop(0)
        return {"status": "failed", "error": f"there was no answer within {seconds:.0f} s"}


def _serve(pipe: Any, folder: Path, is_simulated: bool) -> None:
    try:
        from sparsetir.bench._bundle.trials import Trials

        trials = Trials(folder, is_simulated)
    except (ImportError, SparseTIRError) as error:
        return pipe.send({"error": str(error)})
    pipe.send(trials.machine)
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return None
        try:
            answer = getattr(trials, method)(*args)
        except Exception as error:  # torch may raise anything, and the other cases must still run.
            cause = f"{type(error).__name__}: {error}"
            answer = {"status": "failed", "error": cause, "is_usable": trials.is_usable()}
        pipe.send(answer)
