"""What a back end gives the runtime: something that runs on checked arguments."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from sparsetir.errors import InputError, SparseTIRError
from sparsetir.runtime import cuda


class Region(NamedTuple):
    """The memory of one array, for the length of a call."""

    name: str
    address: int
    nbytes: int
    itemsize: int
    writable: bool
    initialized: bool


class Executor(abc.ABC):
    """Runs one kernel. ``device`` is where its arrays live: ``"cpu"`` or ``"cuda"``."""

    device: str = "cpu"
    target: str = "cpu"
    wants_regions: bool = False

    @property
    def source(self) -> str:
        raise SparseTIRError(f"a kernel for the target {self.target!r} has no source")

    @abc.abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> None:
        """Called as ``run(args)``, or with ``wants_regions`` as ``run(args, regions)``.

        ``args`` lists an address or a scalar for each parameter, then the free sizes, then the
        workspaces' addresses. ``regions`` lists a ``Region`` for every array.
        """

    def machine_code(self) -> tuple[bytes, dict[str, Any]]:
        """A shared library, and what it needs of the hardware."""
        raise InputError(
            f"a kernel for the target {self.target!r} cannot be exported; build it for 'cpu', or "
            "for 'cuda', which with arch= needs no GPU"
        )

    def suited_to(self, device: str) -> "Executor":
        """The same kernel, with code that ``device`` can run."""
        return self

    def on_device(self, launch: Callable[[Any], Any], device: str) -> Callable[[Any], Any]:
        """``launch``, run with the GPU ``device`` current, and on its current stream."""
        return cuda.on_current_stream(launch, device)

    def resources(self) -> Any:
        raise SparseTIRError(
            f"a kernel for the target {self.target!r} has no resources to report; "
            "build it for 'cuda'"
        )

    def profile(self, args: list[Any], regions: list[Region]) -> Any:
        raise SparseTIRError(f"a kernel for the target {self.target!r} has no profile")
