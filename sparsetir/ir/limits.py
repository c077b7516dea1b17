"""How large a function may be. Past this, compiling would exhaust the stack or take hours."""

import contextlib
import sys
from collections.abc import Iterator

from sparsetir._tvm import rewrite
from sparsetir._tvm.nodes import Expr
from sparsetir.errors import ProgramError

MOST_DEPTH = 500
MOST_NODES = 20_000
MOST_NESTING = 32

# The parser and the passes take up to eight frames for each level of an expression.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 8 * (MOST_DEPTH + MOST_NESTING)))

_TOO_DEEP = (
    f"an expression is nested more than {MOST_DEPTH} deep; compute parts of it in local "
    "variables, or in a loop"
)


@contextlib.contextmanager
def within_depth() -> Iterator[None]:
    """For text so deep that it cannot even be read."""
    try:
        yield
    except RecursionError:
        raise ProgramError(_TOO_DEEP) from None


def check_expression(value: object) -> None:
    if not isinstance(value, Expr):
        return
    count, depth = rewrite.measure(value)
    if depth > MOST_DEPTH:
        raise ProgramError(_TOO_DEEP)
    if count > MOST_NODES:
        raise ProgramError(
            f"written out, this expression has {count} operations and operands, and the limit is "
            f"{MOST_NODES}; keep the parts that repeat in local variables"
        )
