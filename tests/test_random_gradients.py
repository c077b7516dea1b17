"""Derived gradients agree with torch's autograd on kernels that nobody wrote."""

import pytest

from tests.random_programs import seeds
from tests.random_programs.gradients import FUNCTIONS, Kernel, check_gradient

SEEDS = range(160, 180)


@pytest.mark.parametrize("seed", seeds(SEEDS, 500))
def test_gradient_matches_autograd(seed):
    check_gradient(seed, ("interpret",) if seed in SEEDS else None)


@pytest.mark.parametrize(
    ("seed", "target"),
    [(1, "cuda-sim"), (10, "cpu"), (1201, "cuda-sim"), (1096, "interpret"), (1452, "cpu")],
)
def test_built_gradient_matches_autograd(seed, target):
    check_gradient(seed, (target,))


def test_the_seeds_reach_every_function_and_construct():
    text = "".join(Kernel(seed).source for seed in SEEDS)
    constructs = [f"T.{name}(" for name in [*FUNCTIONS, "pow", "max", "min", "Select"]]
    constructs += ["T.init", "T.fuse", "T.let", "Ids[", "else:", ", -2):", "alloc_sparse_buffer"]
    assert [construct for construct in constructs if construct not in text] == []
