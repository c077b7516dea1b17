"""Where a benchmark runs: its memory, its threads and its clock."""

import importlib
import importlib.util
import os
import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sparsetir.bench._case import Call
from sparsetir.errors import ToolchainError


@dataclass(frozen=True)
class Device:
    target: str
    # The torch module, or None where it is missing or of no use.
    torch: Any
    description: str

    @classmethod
    def open(cls, target: str) -> Self:
        if target == "cuda-sim":
            return cls(target, None, "simulated on the CPU, so checked and not timed")
        torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        if target == "cuda":
            if torch is None or not torch.cuda.is_available():
                raise ToolchainError(
                    "--target cuda needs a GPU and a CUDA build of torch; "
                    "--target cuda-sim checks the same kernel without either"
                )
            return cls(target, torch, f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        if torch is None:
            return cls(target, None, "install torch for the fastest peers")
        if "OMP_NUM_THREADS" not in os.environ:
            # torch leaves out hyperthreads by default.
            torch.set_num_threads(_usable_cores())
        threads = f"threads: {torch.get_num_threads()}"
        return cls(target, torch, f"{threads}, torch {torch.__version__}")

    @property
    def is_simulated(self) -> bool:
        return self.target == "cuda-sim"

    @property
    def is_gpu(self) -> bool:
        return self.target == "cuda"

    def put(self, array: np.ndarray) -> Any:
        """A copy in torch's own memory: NumPy aligns less, which would slow torch's kernels."""
        if self.torch is None:
            return array
        return self.torch.tensor(array, device="cuda" if self.is_gpu else "cpu")

    def random(self, *shapes: tuple[int, ...]) -> list[Any]:
        """Different float32 operands within [-1, 1], the same on every run."""
        generator = np.random.default_rng(0)
        return [self.put(2 * generator.random(shape, np.float32) - 1) for shape in shapes]

    def can_run(self, package: str) -> bool:
        """Whether an optional package of peers is installed, along with the torch it needs."""
        return self.torch is not None and importlib.util.find_spec(package) is not None

    def to_numpy(self, array: Any) -> np.ndarray:
        """The array on the host; a view of it if it is there already."""
        return array if isinstance(array, np.ndarray) else array.cpu().numpy()

    def seconds(self, call: Call, repeats: int) -> float:
        """How long `repeats` calls in a row take."""
        if self.is_gpu:
            start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.torch.cuda.synchronize()
            start.record()
            for _ in range(repeats):
                call()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return time.perf_counter() - started


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
