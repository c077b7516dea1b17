"""The two ops that torch knows, through which every operator's passes run."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsetir.errors import SparseTIRError

Numbers = tuple[Sequence[int], Sequence[float]]
_OPERATORS: dict[str, "Operator"] = {}
# An op chooses its plan on the host, uploads and waits, none of which a CUDA graph would repeat.
TAGS = (torch.Tag.cudagraph_unsafe,)


class Operator(abc.ABC):
    """A function of tensors, integers and floats. All that varies between calls is among those.

    It lives as long as the process, since a compiled graph refers to it by ``name``.
    """

    # Whether the last tensor is a ticket.
    has_ticket = False

    def __init__(self, name: str) -> None:
        self.name = name
        _OPERATORS[name] = self

    def __call__(
        self, tensors: Sequence[Tensor], sizes: Sequence[int] = (), reals: Sequence[float] = ()
    ) -> list[Tensor]:
        _refuse_tangents(tensors)
        return forward(self.name, list(tensors), list(sizes), list(reals))

    @abc.abstractmethod
    def results(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        """Empty tensors like those of ``forward``. The arguments have no data, and any sizes."""

    @abc.abstractmethod
    def forward(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        """New, contiguous tensors."""

    def kept(self, numbers: Numbers) -> Sequence[int]:
        """The results that ``backward`` needs. The others may be changed in place."""
        return ()

    def differentiable_results(self, numbers: Numbers) -> int:
        """How many results, from the first, take a gradient."""
        return 1

    @abc.abstractmethod
    def backward(
        self,
        grads: Sequence[Tensor],
        tensors: Sequence[Tensor],
        kept: Sequence[Tensor],
        needs: Sequence[bool],
        numbers: Numbers,
    ) -> Sequence[Tensor | None]:
        """For each tensor that ``needs`` it, a new and contiguous gradient of its size."""


def registered(name: str) -> Operator | None:
    return _OPERATORS.get(name)


def _refuse_tangents(tensors: Sequence[Tensor]) -> None:
    """torch would drop them, and report a derivative of zero."""
    is_on = forward_ad._current_level >= 0
    if is_on and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise SparseTIRError("sparsetir's operators have no forward-mode derivatives")


def _on_their_gpu(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A new kernel is compiled for the current device, which torch does not set for an op."""
    index = next((x.get_device() for x in tensors if x.is_cuda), None)
    return contextlib.nullcontext() if index is None else torch.cuda.device(index)


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach() if x.requires_grad else x for x in tensors]


@torch.library.custom_op("sparsetir::forward", mutates_args=(), tags=TAGS)
def forward(name: str, tensors: list[Tensor], sizes: list[int], reals: list[float]) -> list[Tensor]:
    with _on_their_gpu(tensors):
        return _OPERATORS[name].forward(_detached(tensors), (sizes, reals))


@forward.register_fake
def _results(name: str, tensors: list[Tensor], *numbers: Any) -> list[Tensor]:
    return _OPERATORS[name].results(tensors, (numbers[0], numbers[1]))


@torch.library.custom_op("sparsetir::backward", mutates_args=(), tags=TAGS)
def backward(
    name: str,
    grads: list[Tensor],
    tensors: list[Tensor],
    kept: list[Tensor],
    needs: list[bool],
    sizes: list[int],
    reals: list[float],
) -> list[Tensor]:
    grads, tensors, kept = map(_detached, (grads, tensors, kept))
    with _on_their_gpu(tensors):
        found: Any = _OPERATORS[name].backward(grads, tensors, kept, needs, (sizes, reals))
    return [found[k].view(x.shape) for k, x in enumerate(tensors) if needs[k]]


@backward.register_fake
def _gradients(
    name: str, grads: Any, tensors: list[Tensor], kept: Any, needs: list[bool], *numbers: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(tensors, needs, strict=True) if need]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, tensors, *ctx.numbers = inputs
    operator = _OPERATORS[ctx.name]
    ctx.needs = [x.requires_grad for x in tensors]
    ctx.count = operator.differentiable_results(ctx.numbers)
    ctx.save_for_backward(*tensors, *(output[k] for k in operator.kept(ctx.numbers)))
    # Hooks such as save_on_cpu keep only a copy of a ticket, which keeps nothing alive.
    ctx.ticket = tensors[-1] if operator.has_ticket else None
    ctx.mark_non_differentiable(*output[ctx.count :])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    _refuse_tangents(grads[: ctx.count])
    saved, inputs = list(ctx.saved_tensors), len(ctx.needs)
    arrays = grads[: ctx.count], saved[:inputs], saved[inputs:]
    found = iter(backward(ctx.name, *arrays, ctx.needs, *ctx.numbers))
    ctx.ticket = None
    # torch takes an empty list for a list of tensors, and wants one back.
    numbers: list[Any] = [None if values else [] for values in ctx.numbers]
    return None, [next(found) if need else None for need in ctx.needs], *numbers


def _refuse(ctx: Any, grads: list[Tensor]) -> None:
    raise SparseTIRError("sparsetir's operators have first derivatives only")


forward.register_autograd(_differentiate, setup_context=_remember)
backward.register_autograd(_refuse)
