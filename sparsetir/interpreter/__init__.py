"""The language's meaning in executable form. It shares no code with the lowering."""

from tvm import IRModule
from tvm.tirx import PrimFunc

from sparsetir.interpreter._executor import Interpreter
from sparsetir.ir.program import Stage, decode, only_function
from sparsetir.runtime import Kernel

__all__ = ["interpret"]


def interpret(func: PrimFunc | IRModule) -> Kernel:
    """A kernel that runs a stage I function in plain Python, serially and slowly."""
    program = decode(only_function(func, "interpret"))
    program.require("interpret", Stage.I)
    interpreter = Interpreter(program)
    return Kernel(interpreter.signature, interpreter)
