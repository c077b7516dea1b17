"""Makes the max and min of floats pass a NaN on, as NumPy's and torch's do.

LLVM's would depend on the order of the operands, and CUDA's would drop it.
"""

import math

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var


def with_nans_kept(body: Stmt) -> Stmt:
    return rewrite.transform(body, (tirx.Max, tirx.Min), _keeping)


def _keeping(node: Expr) -> Expr:
    if "float" not in nodes.dtype_of(node):
        return node
    beats = tirx.GT if isinstance(node, tirx.Max) else tirx.LT
    first, second = (node.b, node.a) if _is_number(node.b) else (node.a, node.b)
    a, b = Var("a", node.ty), Var("b", node.ty)
    # A comparison with NaN fails, which already keeps the second operand's.
    choice = tirx.Select(beats(a, b), a, b)
    if not _is_number(first):
        choice = tirx.Select(tirx.EQ(a, a), choice, a)
    return tirx.Let(a, first, tirx.Let(b, second, choice))


def _is_number(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)
