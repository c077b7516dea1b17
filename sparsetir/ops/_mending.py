"""Keeps an Inf or a NaN out of the rows that only a tile's gaps connect it to.

A gap times such a value is NaN, and no later sum makes that finite again. So a finite result of
tiles is right as it is, and an operator redoes, entry by entry, only what is not finite.
"""

from sparsetir._tvm.nodes import Expr
from sparsetir.script import tir as T


def doubts(value: Expr, accumulator: str) -> Expr:
    """1 for an Inf or a NaN, and otherwise 0. Unlike a sum of floats, a count runs in vectors."""
    is_finite = T.abs(T.cast(value, accumulator)) < T.FloatImm(accumulator, float("inf"))
    return T.Select(is_finite, 0, 1)
