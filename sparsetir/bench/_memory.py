"""Measures the memory that a call takes."""

import itertools
import os
import tracemalloc

from sparsetir.bench._case import Call
from sparsetir.bench._device import Device


def peak_bytes(call: Call, device: Device) -> int:
    """The most that the call holds at once, beyond what was allocated before it."""
    torch = device.torch
    if device.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Above its highest level, the profiler stops announcing each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # torch's profiler does not see NumPy's arrays, in which kernels keep their temporaries.
        tracemalloc.start()
        try:
            call()
            outside_torch = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return outside_torch + max(itertools.accumulate(x.nbytes() for x in changes), default=0)
