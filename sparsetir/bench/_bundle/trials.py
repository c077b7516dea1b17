"""Checks and times one variant at a time. Lives in the process that holds the GPU."""

import math
import statistics
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsetir.bench._bundle import ARCHIVE, FFI, executors
from sparsetir.bench._bundle.cases import Case
from sparsetir.bench._bundle.job import Call, Job
from sparsetir.bench._bundle.packing import Unpacker
from sparsetir.bench._gpu_clock import GpuClock
from sparsetir.errors import SparseTIRError
from sparsetir.runtime import cuda
from sparsetir.runtime.archive import Json

_TIMING_SECONDS, _LEAST_REPEATS, _MOST_REPEATS = 0.2, 3, 25


class _Poisoned(torch.overrides.TorchFunctionMode):
    """Fills new memory with NaN, so that nothing passes on what an earlier call left there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if func is torch.empty:
            made.fill_(math.nan if made.is_floating_point() else torch.iinfo(made.dtype).max)
        return made


class Trials:
    def __init__(self, folder: Path, is_simulated: bool) -> None:
        self._device, self._job = "cpu" if is_simulated else "cuda", dict[str, Job]()
        self.machine: Json = {"gpu": "simulated", "arch": None}
        if not is_simulated:
            gpu = cuda.require_torch().cuda
            arch = "sm_{}{}".format(*gpu.get_device_capability())
            self.machine = {"gpu": gpu.get_device_name(), "arch": arch, "cuda": torch.version.cuda}
            # No TF32, which ours does not use.
            torch.set_float32_matmul_precision("highest")
        self.machine |= {"torch": str(torch.__version__), "numpy": np.__version__}
        maker = executors.maker(self.machine["arch"], folder / FFI)
        self._reader = Unpacker(zipfile.ZipFile(folder / ARCHIVE), maker)
        self._clock: GpuClock | None = None

    def variant(self, entry: Json, number: int) -> Json:
        job = self._job_of(entry)
        recording = self._reader.recording(entry["variants"][number]["recording"])
        with _Poisoned():
            outcome = job.compared(recording(job.operands))
        if outcome["status"] != "ok" or not entry["case"]["is_large"]:
            return outcome
        return outcome | self._timed(lambda: recording(job.operands))

    def peer(self, entry: Json) -> Json:
        """The first that torch can run. Its error is only reported, as it may sum in 16 bits."""
        job, refusals = self._job_of(entry), {}
        for name, prepare in job.peers().items():
            try:
                call = prepare()
                results = call()
            except RuntimeError as error:
                refusals[name] = str(error).partition("\n")[0]
                continue
            share = job.compared(results)["share_of_tolerance"]
            outcome = {"status": "ok", "label": name, "share_of_tolerance": share}
            return outcome | {"refusals": refusals} | self._timed(call)
        # Raised, so that the worker finds out whether the GPU is still usable.
        raise SparseTIRError(f"no peer could run: {refusals}")

    def is_usable(self) -> bool:
        """After a kernel's fault, CUDA refuses all further work of the process."""
        try:
            return bool(torch.ones(1, device=self._device).item())
        except RuntimeError:
            return False

    def _job_of(self, entry: Json) -> Job:
        if entry["name"] not in self._job:
            self._job.clear()
            slots = next(x["recording"]["inputs"] for x in entry["variants"] if "recording" in x)
            case = Case(**entry["case"])
            self._job[entry["name"]] = Job(case, entry["checksum"], slots, self._device)
        return self._job[entry["name"]]

    def _timed(self, call: Call) -> Json:
        if self._device == "cpu":
            return {}
        self._clock = self._clock or GpuClock(torch)
        first = max(self._clock.seconds(call, 1), 1e-9)
        repeats = min(max(int(_TIMING_SECONDS / first), _LEAST_REPEATS), _MOST_REPEATS)
        times = [self._clock.seconds(call, 1) for _ in range(repeats)]
        return {"seconds": statistics.median(times), "least_seconds": min(times)}
