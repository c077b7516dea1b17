"""The chain rule, through one expression."""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Load, Var
from sparsetir.errors import ProgramError

# Each takes a function's argument, its value, and a maker of constants.
_SLOPES: dict[str, Callable[[Expr, Expr, Callable[[float], Expr]], Expr]] = {
    "exp": lambda x, y, c: y,
    "exp2": lambda x, y, c: y * c(math.log(2)),
    "exp10": lambda x, y, c: y * c(math.log(10)),
    "log": lambda x, y, c: c(1) / x,
    "log2": lambda x, y, c: c(1 / math.log(2)) / x,
    "log10": lambda x, y, c: c(1 / math.log(10)) / x,
    "log1p": lambda x, y, c: c(1) / (c(1) + x),
    "sqrt": lambda x, y, c: c(0.5) / y,
    "rsqrt": lambda x, y, c: c(-0.5) * y / x,
    "sin": lambda x, y, c: tirx.cos(x),
    "cos": lambda x, y, c: c(0) - tirx.sin(x),
    "tan": lambda x, y, c: c(1) + y * y,
    "atan": lambda x, y, c: c(1) / (c(1) + x * x),
    "sinh": lambda x, y, c: tirx.cosh(x),
    "cosh": lambda x, y, c: tirx.sinh(x),
    "tanh": lambda x, y, c: c(1) - y * y,
    "sigmoid": lambda x, y, c: y * (c(1) - y),
    "erf": lambda x, y, c: c(2 / math.sqrt(math.pi)) * tirx.exp(c(0) - x * x),
    "fabs": lambda x, y, c: tirx.Select(x > c(0), c(1), tirx.Select(x < c(0), c(-1), c(0))),
}
_STEPS = ("floor", "ceil", "round", "trunc", "nearbyint")

# A load, the tests under which it counts, and the gradient that reaches it.
Term = tuple[Expr, tuple[Expr, ...], Expr]


def depends_on(value: Expr, buffers: set[Var]) -> bool:
    """Whether a small change of the buffers changes ``value``. Tests and subscripts only jump."""
    if "float" not in nodes.dtype_of(value) or nodes.call_name(value) in _STEPS:
        return False
    if isinstance(value, Load):
        return value.source in buffers
    operands = filter(nodes.is_scalar, rewrite.children(value))
    return any(depends_on(operand, buffers) for operand in operands)


def terms(value: Expr, seed: Expr, buffer: Var, tests: tuple[Expr, ...] = ()) -> Iterator[Term]:
    """What each load of ``buffer`` in ``value`` gets, if ``value`` gets ``seed``."""
    if not depends_on(value, {buffer}):
        return
    if isinstance(value, Load):
        yield value, tests, seed
        return
    for operand, test, gradient in _operands(value, seed):
        yield from terms(operand, gradient, buffer, tests if test is None else (*tests, test))


def _operands(value: Expr, seed: Expr) -> list[tuple[Expr, Expr | None, Expr]]:
    def constant(number: float) -> Expr:
        return tirx.const(number, nodes.dtype_of(value))

    parts, name = rewrite.children(value), nodes.call_name(value)
    if isinstance(value, tirx.Select) or name == "if_then_else":
        return [(parts[1], parts[0], seed), (parts[2], tirx.Not(parts[0]), seed)]
    if isinstance(value, tirx.Cast):
        return [(parts[0], None, nodes.cast(seed, nodes.dtype_of(parts[0])))]
    if isinstance(value, tirx.Let):
        return [(rewrite.substitute(value.body, {value.var: value.value}), None, seed)]
    if name in _SLOPES:
        return [(parts[0], None, seed * _SLOPES[name](parts[0], value, constant))]
    if len(parts) != 2:
        raise ProgramError(f"the derivative of {name or type(value).__name__} is not known")
    a, b = parts
    if isinstance(value, tirx.Max | tirx.Min):
        # As in torch, a constant takes all of a tie, and two variables share it.
        wins = (a > b, b > a) if isinstance(value, tirx.Max) else (a < b, b < a)
        is_bound = any(isinstance(part, tirx.FloatImm) for part in parts)
        ties = [] if is_bound else [(x, tirx.EQ(a, b), seed * constant(0.5)) for x in parts]
        return [(a, wins[0], seed), (b, wins[1], seed), *ties]
    if name == "pow":
        by_base = seed * b * tirx.power(a, b - constant(1))
        by_exponent = seed * value * tirx.log(a)
        return [(a, tirx.NE(b, constant(0)), by_base), (b, tirx.NE(a, constant(0)), by_exponent)]
    match value:
        case tirx.Add():
            gradients = (seed, seed)
        case tirx.Sub():
            gradients = (seed, constant(0) - seed)
        case tirx.Mul():
            gradients = (seed * b, seed * a)
        case tirx.Div():
            gradients = (seed / b, constant(0) - seed * value / b)
        case _:
            raise ProgramError(f"the derivative of {name or type(value).__name__} is not known")
    return [(a, None, gradients[0]), (b, None, gradients[1])]
