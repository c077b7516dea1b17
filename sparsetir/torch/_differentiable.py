"""Gives a plan or a kernel its backward pass."""

from typing import Any

from sparsetir.ops import Plan
from sparsetir.torch._plans import DifferentiablePlan


def differentiable(plan: Plan) -> Any:
    return DifferentiablePlan(plan)
