"""Graph attention as a torch operator."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sparsetir.ops._gat import Edges, GraphAttention, Inputs, Settings
from sparsetir.ops._options import options_of
from sparsetir.torch._library import Numbers, Operator
from sparsetir.torch._tensors import target_of
from sparsetir.torch._tickets import holder_of
from sparsetir.torch.nn._graph import Layout, graph_of


class Switches(NamedTuple):
    """The operator's sizes. ``loops`` and ``looped`` are those of a ``Layout``."""

    edges: int
    loops: int
    looped: int
    has_bias: int
    has_dropout: int
    shows_weights: int


class _Attend(Operator):
    """Takes those ``Inputs`` that are switched on, and the graph's ticket. The real is the slope.

    Gives the result, then the weights if they are shown, then the peaks and the totals.
    """

    has_ticket = True

    def results(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        (x, _, dst, *_), switches = tensors, Switches(*numbers[0])
        shapes = [dst.shape, dst.shape]
        if switches.shows_weights:
            shapes.insert(0, (switches.edges + switches.looped, x.shape[1]))
        return [x.new_empty((dst.shape[0], *x.shape[1:])), *map(dst.new_empty, shapes)]

    def differentiable_results(self, numbers: Numbers) -> int:
        return 2 if Switches(*numbers[0]).shows_weights else 1

    def kept(self, numbers: Numbers) -> Sequence[int]:
        return (0, 2, 3, 1) if Switches(*numbers[0]).shows_weights else (0, 1, 2)

    def forward(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        switches, (slope,) = Switches(*numbers[0]), numbers[1]
        plan, inputs = _prepared(tensors, switches)
        y, peaks, totals = plan.forward(inputs, slope)
        weights = [plan.weights(inputs, peaks, totals, slope)] if switches.shows_weights else []
        return [y, *weights, peaks, totals]

    def backward(
        self,
        grads: Sequence[Tensor],
        tensors: Sequence[Tensor],
        kept: Sequence[Tensor],
        needs: Sequence[bool],
        numbers: Numbers,
    ) -> Sequence[Tensor | None]:
        plan, inputs = _prepared(tensors, Switches(*numbers[0]))
        packed = [grad.contiguous() for grad in grads]
        return plan.backward(packed, inputs, list(kept), numbers[1][0])


def _prepared(tensors: Sequence[Tensor], switches: Switches) -> tuple[GraphAttention, Inputs]:
    x, src, dst, *extras, ticket = tensors
    structure, target = holder_of(ticket), target_of(x)
    layout = Layout(len(dst), len(src), switches.loops, switches.looped)
    graph, options = graph_of(structure, layout), options_of(x.dtype, target, True)
    edges = structure.get(
        (Edges, layout, target), lambda: Edges(*graph, options.on_gpu), lambda _: graph.plan_bytes
    )
    settings = Settings(x.shape[1], x.shape[2], options, edges.idtype, *map(bool, switches[3:]))
    plan = structure.get(
        (layout, settings, x.device), lambda: GraphAttention(edges, settings, target), lambda _: 0
    )
    bias = extras[0] if switches.has_bias else None
    return plan, Inputs(x, src, dst, bias, extras[-1] if switches.has_dropout else None)


ATTEND = _Attend("graph_attention")
