"""A CUDA file, loaded for simulation."""

import ctypes
from collections.abc import Sequence

from sparsetir._toolchain.forks import fork_safe_lock
from sparsetir._toolchain.scratch import load_library
from sparsetir.errors import SimulationError, ToolchainError
from sparsetir.sim._abi import pack_arguments, pack_regions
from sparsetir.sim._compile import compile_source
from sparsetir.sim._counts import read_profile
from sparsetir.sim._profile import Profile
from sparsetir.sim._region import Region

# The engine keeps its state in globals, which every simulator shares.
_ENGINE_LOCK = fork_safe_lock()


class Simulator:
    """Compiles a CUDA file whose host launcher is the tvm_ffi function ``run``."""

    def __init__(self, source: str) -> None:
        code = compile_source(source)
        try:
            # The library's constructor calls into the engine.
            with _ENGINE_LOCK:
                library = load_library(code, ctypes.CDLL)
            self._launcher = library["__tvm_ffi_run"]
        except AttributeError as error:
            raise ToolchainError(f"the simulator could not load the source: {error}") from error
        self._kernels = library["sim_kernels"]
        self._run, self._counts = library["sim_run"], library["sim_counts"]
        self._run.restype = self._counts.restype = ctypes.c_char_p

    def run(self, args: Sequence[int | float], regions: Sequence[Region]) -> None:
        """Calls ``run(*args)``, whose kernels may reach only ``regions``.

        A fault raises ``SimulationError`` and leaves every region as it was.
        """
        self._simulate(args, regions, profile=False)

    def profile(self, args: Sequence[int | float], regions: Sequence[Region]) -> Profile:
        """Does all that ``run`` does, and counts what the warps ask of the hardware."""
        counts = self._simulate(args, regions, profile=True)
        return read_profile(counts, [region.name for region in regions])

    def _simulate(
        self, args: Sequence[int | float], regions: Sequence[Region], profile: bool
    ) -> bytes:
        """Returns the engine's counts."""
        packed_args = pack_arguments(args)
        packed_regions = pack_regions(regions)
        with _ENGINE_LOCK:
            fault = self._run(
                self._launcher,
                self._kernels,
                packed_args,
                len(args),
                packed_regions,
                ctypes.c_size_t(len(regions)),
                ctypes.c_bool(profile),
            )
            if fault is not None:
                raise SimulationError(fault.decode(errors="replace"))
            return self._counts()
