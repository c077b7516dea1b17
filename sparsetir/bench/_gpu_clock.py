"""Times the work that a call gives a GPU, from a cold L2 cache and without the host's share."""

import math
import time
from typing import Any

from sparsetir.bench._case import Call

_LEAST_FLUSH_BYTES = 512 << 20
# A call that waits for the GPU cannot be hidden by a flush of any length.
_LONGEST_FLUSH_SECONDS = 0.01


class GpuClock:
    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # Reading leaves clean lines. After writing, the timed call would pay for their write-back.
        self._flush = torch.zeros(max(_LEAST_FLUSH_BYTES, 4 * cache) // 4, device="cuda").sum
        self._flush_seconds = min(self._after_flushes(1, self._flush) for _ in range(3))

    def seconds(self, call: Call, repeats: int) -> float:
        """The sum over `repeats` calls. The host queues each while the GPU is still flushing."""
        self._cuda.synchronize()
        started = time.perf_counter()
        call()
        launch_seconds = time.perf_counter() - started
        cover = min(2 * launch_seconds, _LONGEST_FLUSH_SECONDS)
        flushes = 1 + math.ceil(cover / self._flush_seconds)
        return sum(self._after_flushes(flushes, call) for _ in range(repeats))

    def _after_flushes(self, flushes: int, call: Call) -> float:
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(flushes):
            self._flush()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
