"""Derives the backward pass of a kernel."""

from collections.abc import Sequence

from sparsetir import script as _script  # noqa: F401  (Installs the printer.)
from sparsetir._autodiff.backward import backward
from sparsetir.transform._pass import FuncOrModule, apply


def grad(func: FuncOrModule, wrt: Sequence[str], outputs: Sequence[str]) -> FuncOrModule:
    """The stage I function that gives the gradients of the buffers ``wrt``.

    It takes the parameters of ``func``, with the ``outputs`` as ``func`` left them. Then it takes
    ``d{name}`` for each output, which it reads, and for each of ``wrt``, which it writes.
    """
    return apply(lambda program: backward(program, wrt, outputs), func, "grad")
