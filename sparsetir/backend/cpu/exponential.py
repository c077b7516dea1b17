"""``exp`` in float32 as a polynomial, since LLVM would call the C library once for each lane.

It is within two units in the last place.
"""

import math

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var

# Below the first the result is 0, and from the second on it is infinite.
_LEAST, _GREATEST = -104.0, 89.0
# Adding it rounds a small float to a whole number, which then stands in the low bits.
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
# The first part has so few bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_DEGREE = 7


def with_inline_exp(body: Stmt) -> Stmt:
    def inline(call: Expr) -> Expr:
        is_wanted = nodes.is_call(call, "exp") and nodes.dtype_of(call).startswith("float32x")
        return _exp(call.args[0]) if is_wanted else call

    return rewrite.transform(body, nodes.Call, inline)


def _exp(argument: Expr) -> Expr:
    """``2**n * exp(r)``, where ``n`` is the whole number nearest to ``x / ln 2``."""
    floats = nodes.dtype_of(argument)
    lanes, integers = int(floats.partition("x")[2]), floats.replace("float", "int")
    lets: list[tuple[Var, Expr]] = []

    def let(name: str, value: Expr) -> Var:
        lets.append((Var(name, value.ty), value))
        return lets[-1][0]

    def constant(value: float, dtype: str = "float32") -> Expr:
        return tirx.Broadcast(tirx.const(value, dtype), lanes)

    def power_of_two(exponent: Expr) -> Expr:
        return tirx.reinterpret(
            floats, (exponent + constant(127, "int32")) << constant(23, "int32")
        )

    given = let("given", argument)
    x = tirx.Select(tirx.GT(given, constant(_GREATEST)), constant(_GREATEST), given)
    x = let("x", tirx.Select(tirx.LT(given, constant(_LEAST)), constant(0), x))
    rounded = let("rounded", x * constant(1 / math.log(2)) + constant(_ROUNDER))
    whole = let("whole", rounded - constant(_ROUNDER))
    r = let("r", whole * constant(-_LN2_LOW) + (whole * constant(-_LN2_HIGH) + x))
    series = constant(1 / math.factorial(_DEGREE))
    for power in reversed(range(_DEGREE)):
        series = series * r + constant(1 / math.factorial(power))
    # 2**128 and 2**-150 are no normal floats, so the power is applied in two halves.
    n = let("n", tirx.reinterpret(integers, rounded) - constant(_ROUNDER_BITS, "int32"))
    half = let("half", n >> constant(1, "int32"))
    scaled = let("scaled", series * power_of_two(half) * power_of_two(n - half))
    result = tirx.Select(tirx.LT(given, constant(_LEAST)), constant(0), scaled)
    for var, value in reversed(lets):
        result = tirx.Let(var, value, result)
    return result
