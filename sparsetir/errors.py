"""The exceptions that sparsetir raises."""


class SparseTIRError(Exception):
    """The base of every error that sparsetir raises."""


class InputError(SparseTIRError, ValueError):
    """An argument or an input file is wrong. Nothing has been written."""


class ProgramError(SparseTIRError):
    """A kernel is malformed, or a pass was handed one that it cannot take."""


class ScheduleError(SparseTIRError):
    """A schedule step was refused, or a schedule would give a wrong result."""


class ToolchainError(SparseTIRError):
    """A compiler, a package or a device is missing, or a compiler failed."""


class SimulationError(SparseTIRError):
    """The CUDA simulator found a fault in a kernel."""
