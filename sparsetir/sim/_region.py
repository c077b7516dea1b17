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
        if self.address < 0 or self.nbytes < 0 or self.itemsize < 1:
            raise InputError(
                f"{self}: the address and size must not be negative, and itemsize must be positive"
            )
        if self.nbytes and not self.address:
            raise InputError(f"{self}: only an empty region can be at address 0")
