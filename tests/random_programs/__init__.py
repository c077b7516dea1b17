"""Seeded random kernels with their arguments. To see one: ``print(generate(seed).source)``."""

import os
import random
from dataclasses import dataclass

import numpy as np

from tests.kernels.snippets import source
from tests.random_programs.declarations import Declarations
from tests.random_programs.statements import Statements

__all__ = ["FIRST_WIDE_SEED", "RandomProgram", "generate", "seeds"]

FIRST_WIDE_SEED = 300


@dataclass(frozen=True)
class RandomProgram:
    source: str
    arguments: dict

    def run(self, kernel):
        """Calls ``kernel`` on copies of the arguments, and gives the arrays afterwards."""
        arrays = {k: v.copy() for k, v in self.arguments.items() if isinstance(v, np.ndarray)}
        kernel(**(self.arguments | arrays))
        return arrays


def seeds(quick, count):
    """The ``quick`` seeds, or under ``make fuzz`` that many from the seed that it names."""
    first = os.environ.get("FUZZ_FROM")
    return list(quick) if first is None else list(range(int(first), int(first) + count))


def generate(seed):
    # Unlike NumPy's generators, Python's draws from plain lists and gives plain integers.
    rng = random.Random(seed)
    declared = Declarations(rng, wide=seed >= FIRST_WIDE_SEED)
    body = Statements(rng, declared).function_body()
    text = source(", ".join(declared.parameters), *declared.lines, "\n".join(body))
    return RandomProgram(text, declared.arguments)
