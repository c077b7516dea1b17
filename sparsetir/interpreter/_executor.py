"""Runs a compiled function on the arguments that the runtime has checked."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsetir._tvm import nodes
from sparsetir.interpreter._function import Function
from sparsetir.ir.program import Program
from sparsetir.ir.signature import free_sizes, signature_of
from sparsetir.runtime.executor import Executor, Region


class Interpreter(Executor):
    target = "interpret"
    wants_regions = True

    def __init__(self, program: Program) -> None:
        self.function = Function(program)
        searched = program.searched | self.function.searched
        self.signature = signature_of(program.update(searched=searched))
        self.variables = [*program.params, *free_sizes(program)]

    def run(self, args: Sequence[Any], regions: Sequence[Region]) -> None:
        pairs = zip(self.variables, args, strict=True)
        scalars = {var: value for var, value in pairs if nodes.is_scalar(var)}
        slots = self.signature.slots
        memory = {self.variables[slots[region.name]]: _bytes(region) for region in regions}
        self.function.run(scalars, memory)


def _bytes(region: Region) -> np.ndarray:
    if region.nbytes == 0:
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * region.nbytes).from_address(region.address))
