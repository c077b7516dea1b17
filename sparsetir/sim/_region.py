"""A buffer in the simulated device's global memory."""

from dataclasses import dataclass

from sparsetir.errors import InputError


@dataclass(frozen=True)
class Region:
    """Host memory that kernels may reach. It must stay alive while they run.

    With ``initialized=False``, reading an element that the run has not written is a fault.
    """

    name: str
    address: int
    nbytes: int
    itemsize: int
    writable: bool
    initialized: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.address <= self.address + self.nbytes < 2**63:
            raise InputError(f"{self}: the address or the size is negative or too large")
        if self.itemsize < 1:
            raise InputError(f"{self}: itemsize must be positive")
        if self.nbytes and not self.address:
            raise InputError(f"{self}: only an empty region can be at address 0")
