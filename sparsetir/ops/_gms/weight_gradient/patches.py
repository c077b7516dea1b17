"""How the gradient of one relation's weights is cut up."""

from dataclasses import dataclass

from sparsetir._tvm.codegen import vector_registers
from sparsetir.ops._gms.settings import Settings
from sparsetir.ops._tiles import WARP, cpu_lanes

_CPU_PATCH, _CPU_VECTORS = 128, 2
_GPU_TILE = 4


@dataclass(frozen=True)
class Side:
    """Channels make ``patches``, a patch has ``tiles``, and a register tile is ``size`` long."""

    channels: int
    tiles: int
    size: int

    @property
    def patch(self) -> int:
        return self.tiles * self.size

    @property
    def patches(self) -> int:
        return -(-self.channels // self.patch)


def sides_of(settings: Settings) -> tuple[Side, Side]:
    """The input and the output channels of one block. On a GPU, each tile is a thread's."""
    inputs, outputs = settings.c_in // settings.groups, settings.outputs
    if not settings.options.on_gpu:
        width = min(_CPU_VECTORS * cpu_lanes(settings.options), _power_of_two(outputs))
        height = vector_registers()[0] // 2 // _CPU_VECTORS
        return _on_cpu(inputs, min(height, inputs)), _on_cpu(outputs, width)
    if settings.is_depthwise:
        return Side(1, 1, 1), Side(outputs, min(_power_of_two(outputs), 2 * WARP), 1)
    return _on_gpu(inputs), _on_gpu(outputs)


def patches_of(settings: Settings) -> int:
    down, across = sides_of(settings)
    return settings.blocks * down.patches * across.patches


def _on_cpu(channels: int, size: int) -> Side:
    patches = -(-channels // _CPU_PATCH)
    return Side(channels, -(-channels // (patches * size)), size)


def _on_gpu(channels: int) -> Side:
    threads = min(_power_of_two(channels), 16 if channels > 8 * _GPU_TILE else 8)
    return Side(channels, threads, min(_power_of_two(-(-channels // threads)), _GPU_TILE))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
