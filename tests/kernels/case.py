"""A kernel together with its inputs and its right answer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class Case:
    """``make(rng)`` gives the keyword arguments of a call, and the expected outputs by name."""

    func: PrimFunc
    make: Callable

    def check(self, kernel, rng):
        arguments, expected = self.make(rng)
        inputs = {name: np.copy(value) for name, value in arguments.items() if name not in expected}
        kernel(**arguments)
        for name, value in expected.items():
            np.testing.assert_allclose(arguments[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
        for name, value in inputs.items():
            np.testing.assert_array_equal(arguments[name], value, err_msg=f"{name} was written")


def case(func):
    """Turns the decorated ``make`` into a case of ``func``."""
    return lambda make: Case(func, make)


def garbage(shape, dtype="float32"):
    """Large values of both signs, so that they show through a sum, a max and a min."""
    array = np.full(shape, 9984, dtype)
    array.reshape(-1)[1::2] = -9984
    return array
