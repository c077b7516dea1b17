"""What a gather-matmul-scatter kernel depends on, and the tile sizes that follow."""

from dataclasses import dataclass, replace
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir._tvm.codegen import vector_registers
from sparsetir.ops._activations import Activation
from sparsetir.ops._gms.program import gather_matmul_scatter
from sparsetir.ops._options import Options
from sparsetir.ops._tiles import WARP, cpu_lanes
from sparsetir.runtime.arrays import numpy_dtype

_CPU_HEIGHT, _GPU_HEIGHT = 6, 16
_MOST_SHARED_SUMS = 16 * 1024
_TENSOR_TILE, _TENSOR_STRIP = 16, 64
_TERMS = {"float16": 2, "bfloat16": 3}


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


@dataclass(frozen=True)
class Settings:
    """``weights`` gives the order of the dimensions of ``W``: relation, input and output channel.

    With ``is_ragged`` a row sums any number of sources, and without it has one. With
    ``keeps_sums`` the result has the accumulator's type.
    """

    c_in: int
    c_out: int
    options: Options
    idtype: str
    weights: str = "rio"
    groups: int = 1
    is_ragged: bool = False
    is_weighted: bool = False
    activation: Activation | None = None
    keeps_sums: bool = False

    @property
    def is_atomic(self) -> bool:
        """Whether tiles run all at once. Otherwise one thread or warp owns a part of the rows."""
        return self.options.on_gpu and not self.options.deterministic

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.c_in == self.c_out > 1

    @property
    def result(self) -> str:
        return self.options.accumulator if self.keeps_sums else self.options.dtype

    @property
    def finishes(self) -> bool:
        """Whether a last step rounds or activates the sums."""
        return self.result != self.options.accumulator or self.activation is not None

    @property
    def height(self) -> int:
        """The rows in a tile."""
        if not self.options.on_gpu:
            return _CPU_HEIGHT
        row_bytes = rounded_up(self.c_in, WARP) * numpy_dtype(self.options.accumulator).itemsize
        fitting = min(_MOST_SHARED_SUMS // self.c_in, self.options.shared_bytes // row_bytes)
        return max(1, min(_GPU_HEIGHT, fitting))

    @property
    def terms(self) -> int:
        """How many 16-bit numbers add up to a row's float32 sum, each rounding what is left."""
        return _TERMS[self.options.dtype] if self.is_ragged else 1

    @property
    def on_tensor_cores(self) -> bool:
        if not (self.is_atomic and self.options.is_half and self.groups == 1):
            return False
        # A product of two float16 can be too small for any such term.
        if self.is_weighted and self.options.dtype == "float16":
            return False
        row_bytes = rounded_up(self.c_in, _TENSOR_TILE) * (4 + 2 * self.terms) + 4 * _TENSOR_STRIP
        return self.height == _TENSOR_TILE and self.height * row_bytes <= self.options.shared_bytes

    @property
    def blocks(self) -> int:
        """The groups that have products of their own. Depthwise channels share vectors instead."""
        return 1 if self.is_depthwise else self.groups

    @property
    def outputs(self) -> int:
        """The output channels of one block."""
        return self.c_out // self.blocks

    @property
    def depth(self) -> int:
        """The input channels that one output sums."""
        count = self.c_in // self.groups
        return rounded_up(count, _TENSOR_TILE) if self.on_tensor_cores else count

    @property
    def width(self) -> int:
        """The output channels in a tile."""
        if self.on_tensor_cores:
            step, most = _TENSOR_TILE, _TENSOR_STRIP
        elif self.options.on_gpu:
            step = most = WARP
        else:
            step = min(cpu_lanes(self.options), 1 << (self.outputs - 1).bit_length())
            most = vector_registers()[0] * 3 // 4 // _CPU_HEIGHT * step
        return rounded_up(-(-self.outputs // -(-self.outputs // most)), step)

    @property
    def strips(self) -> int:
        return -(-self.outputs // self.width)

    @property
    def stored(self) -> tuple[int, int]:
        """The input and the output channels of ``W``. Its first dimension spans all groups."""
        if self.weights == "ior":
            return self.c_in, self.c_out // self.groups
        return self.c_in // self.groups, self.c_out

    def in_order(self, relation: Any, inward: Any, outward: Any) -> tuple[Any, ...]:
        return tuple({"r": relation, "i": inward, "o": outward}[key] for key in self.weights)

    def weight_at(self, r: Any, block: Any, inward: Any, outward: Any) -> tuple[Any, ...]:
        """The place in ``W`` of two channels that are counted within a block."""
        if self.weights != "ior":
            return self.in_order(r, inward, block * self.outputs + outward)
        if self.is_depthwise:
            return outward, 0, r
        return block * (self.c_in // self.groups) + inward, outward, r

    def transposed(self) -> "Settings":
        """For the kernel that takes the same weights from ``dY`` to ``dX``."""
        weights = self.weights.translate(str.maketrans("io", "oi"))
        return replace(self, c_in=self.c_out, c_out=self.c_in, weights=weights, activation=None)

    def program(self) -> PrimFunc:
        return gather_matmul_scatter(self)
