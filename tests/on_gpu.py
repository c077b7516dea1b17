"""A pytest plugin that runs every CUDA kernel of the tests on a GPU: ``pytest -p tests.on_gpu``.

It keeps the tests that use "cuda" or "cuda-sim", and moves the calls of "cuda-sim" to the GPU.
"""

import ctypes
import functools
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sparsetir import sim
from sparsetir.backend.cuda.executors import GpuExecutor, SimulatedExecutor, choose_arch
from sparsetir.runtime.cuda import on_current_stream


@functools.cache
def _native(source):
    return GpuExecutor(source, choose_arch(None, True))


def _run_on_gpu(executor, args, regions):
    hosts, copies = {}, {}
    for region in sorted((r for r in regions if r.nbytes), key=lambda r: r.nbytes):
        memory = (ctypes.c_uint8 * region.nbytes).from_address(region.address)
        host = hosts[region.address] = torch.from_numpy(np.ctypeslib.as_array(memory))
        # A temporary stays unwritten, so that compute-sanitizer sees a read of it.
        copies[region.address] = (
            host.cuda() if region.initialized else torch.empty_like(host, device="cuda")
        )
    moved = [copies[x].data_ptr() if type(x) is int and x in copies else x for x in args]
    on_current_stream(_native(executor.source).run, "cuda:0")(moved)
    torch.cuda.synchronize()
    for region in regions:
        if region.nbytes and region.writable and region.initialized:
            hosts[region.address].copy_(copies[region.address])


def _when_needed(simulator):
    return lambda source: SimpleNamespace(profile=lambda *args: simulator(source).profile(*args))


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("tests.on_gpu needs a GPU")
    SimulatedExecutor.run = _run_on_gpu
    # Most kernels now have no use for the simulator, which takes as long to compile.
    sim.Simulator = _when_needed(sim.Simulator)


def _runs_cuda(item):
    source = inspect.getsource(item.function)
    # Planted faults and counts are the simulator's own business.
    if item.path.parent.name == "sim" or "SimulationError" in source or "kernels_of" in source:
        return False
    params = getattr(getattr(item, "callspec", None), "params", {})
    for name in ("executor", "target", "device"):
        if name in params:
            is_doubled = name == "executor" or item.path.parent.name == "ops"
            return params[name] == "cuda" or (params[name] == "cuda-sim" and not is_doubled)
    return any(word in f"{item.nodeid} {source}" for word in ("cuda", "gpu", "SIM"))


def pytest_collection_modifyitems(items):
    items[:] = filter(_runs_cuda, items)
