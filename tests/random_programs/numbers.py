"""Random typed expressions, whose text means the same in a kernel and in ``as_python``."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = [*INTEGERS, *FLOATS, "bool"]
ROUNDED_FUNCTIONS = {
    1: "acos acosh asin asinh atan atanh cos cosh erf exp exp10 exp2 log log10 log1p log2 rsqrt "
    "sigmoid sin sinh tan tanh",
    2: "atan2 hypot pow",
}


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype)).type


def awkward_values(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype in INTEGERS:
        ends = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 31, 32, 64, 100, 255, 65536, 1103515245, -1, -2, -7, -128]
        values += [ends.min, ends.min + 1, ends.max, ends.max - 1, ends.max // 2 + 1]
        return [value for value in values if ends.min <= value <= ends.max]
    ends = ml_dtypes.finfo(numpy_type(dtype))
    values = [0.0, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 1e-4, 20.0, 95.0, 300.0, 2.0**31, 1e19, np.inf]
    values += [float(ends.max), float(ends.smallest_normal), float(ends.smallest_subnormal)]
    return [np.nan, *(sign * value for value in values for sign in (1, -1))]


@dataclass(frozen=True)
class Value:
    """A ``fusable`` product would round otherwise inside a sum. ``any_zero``: of either sign."""

    text: str
    dtype: str
    fusable: bool = False
    any_zero: bool = False


def _made(text, dtype, *parts, **flags):
    inherited = {flag: any(getattr(x, flag) for x in parts) for flag in ("fusable", "any_zero")}
    return Value(text, dtype, **(inherited | flags if dtype in FLOATS else {}))


class Numbers:
    """``inputs`` maps a type to its buffer's name. ``names`` holds the variables in scope."""

    def __init__(self, rng, inputs):
        self.rng, self.inputs, self.names = rng, inputs, [Value("i", "int32")]

    def value(self, dtype, depth):
        if depth <= 0 or self.rng.random() < 0.1:
            return self._leaf(dtype)
        own = self._float if dtype in FLOATS else self._truth if dtype == "bool" else self._integer
        return self.rng.choice([own] * 6 + [self._cast, self._choice, self._gather])(
            dtype, depth - 1
        )

    def steady(self, dtype, depth, *flags):
        """A value with none of these flags."""
        while any(getattr(value := self.value(dtype, depth), flag) for flag in flags):
            depth -= 1
            if depth < -3:
                return self.constant(dtype)
        return value

    def rounded(self, dtype, depth):
        """A call that may be off in its last places."""
        count = self.rng.choice([1] * 6 + [2])
        name = self.rng.choice(ROUNDED_FUNCTIONS[count].split())
        arguments = ", ".join(self.steady(dtype, depth, "any_zero").text for _ in range(count))
        return Value(f"T.{name}({arguments})", dtype)

    def constant(self, dtype):
        value = self.rng.choice(awkward_values(dtype))
        text = repr(value) if np.isfinite(float(value)) else f'float("{value}")'
        return Value(f"T.{dtype}({text})", dtype)

    def _leaf(self, dtype):
        names, kind = [name for name in self.names if name.dtype == dtype], self.rng.random()
        if names and kind < 0.35:
            return self.rng.choice(names)
        if kind > 0.8:
            return self.constant(dtype)
        if dtype in self.inputs:
            return Value(f"{self.rng.choice(self.inputs[dtype])}[i]", dtype)
        source = self.rng.choice(list(self.inputs))
        return self._converted(Value(f"{self.rng.choice(self.inputs[source])}[i]", source), dtype)

    def _operands(self, dtype, depth, *flags):
        a, b = (
            self.steady(dtype, depth, *flags) if flags else self.value(dtype, depth) for _ in "ab"
        )
        # A bare literal takes the type of a wide operand, in NumPy and in a kernel.
        if dtype in ("int32", "uint32", "int64", "float32", "float64") and self.rng.random() < 0.2:
            literals = [0, 1, 2, 3, 4, 30, 12345, 1103515245, 2147483647]
            b = Value(
                str(self.rng.choice([0.0, 0.1, 1.0, 2] if dtype in FLOATS else literals)), dtype
            )
        return a, b

    def _converted(self, value, dtype):
        return _made(f'T.cast({value.text}, "{dtype}")', dtype, value)

    def _cast(self, dtype, depth):
        return self._converted(self.value(self.rng.choice([*self.inputs, *DTYPES]), depth), dtype)

    def _choice(self, dtype, depth):
        test, a, b = self.value("bool", depth), self.value(dtype, depth), self.value(dtype, depth)
        form = self.rng.choice(
            ["T.if_then_else({}, {}, {})", "T.Select({}, {}, {})", "({1} if {0} else {2})"]
        )
        return _made(form.format(test.text, a.text, b.text), dtype, a, b)

    def subscript(self, depth):
        index = self.value(self.rng.choice(["int32"] * 6 + INTEGERS), depth)
        forms = ["{}", "{}", "{} % T.{}(24)", "{} & T.{}(15)", "{} + T.{}(1)"]
        forms += ["{} + i", "i - {}", "{} % n", "{} * 4 + i"] * (index.dtype == "int32")
        return self.rng.choice(forms).format(index.text, index.dtype)

    def _gather(self, dtype, depth):
        if dtype not in self.inputs:
            return self._cast(dtype, depth)
        return Value(f"{self.rng.choice(self.inputs[dtype])}[{self.subscript(depth)}]", dtype)

    def _integer(self, dtype, depth):
        operators = ["+", "+", "-", "-", "*", "*", "//", "//", "%", "%", "&", "|", "^", "<<", ">>"]
        forms = [f"({{}} {op} {{}})" for op in operators]
        forms += [f"T.{name}({{}}, {{}})" for name in ("min", "max", "truncdiv", "truncmod")]
        forms += ["(-{})", "(~{})", "T.abs({})", "abs({})", "({} ** 2)"]
        forms += ["T.popcount({})"] * (dtype in ("uint32", "uint64"))
        a, b = self._operands(dtype, depth)
        return Value(self.rng.choice(forms).format(a.text, b.text), dtype)

    def _float(self, dtype, depth):
        kind = self.rng.choice(["sum", "sum", "product", "product", "quotient", "extreme", "exact"])
        flags = {"sum": ["fusable"], "quotient": ["any_zero"], "exact": ["any_zero"]}.get(kind, [])
        a, b = self._operands(dtype, depth, *flags)
        functions = ["abs", "floor", "ceil", "trunc", "round", "nearbyint", "sqrt"]
        exact = [f"T.{name}({{}})" for name in functions] + ["(-{})"]
        exact += ["T.fmod({}, {})", "T.nextafter({}, {})"]
        forms = {
            "sum": ["({} + {})", "({} - {})"],
            "product": ["({} * {})"],
            "quotient": ["({} / {})"],
            "extreme": ["T.max({}, {})", "T.min({}, {})"],
            "exact": exact,
        }
        text = self.rng.choice(forms[kind]).format(a.text, b.text)
        value = _made(text, dtype, a, b)
        if kind == "extreme":
            return replace(value, any_zero=True)
        return replace(value, fusable=True) if kind in ("product", "quotient") else value

    def _truth(self, _, depth):
        kind = self.rng.random()
        if kind < 0.25:
            a, b = self.value("bool", depth), self.value("bool", depth)
            forms = ["({} and {})", "({} or {})", "(not {})", "({} & {})", "({} ^ {})"]
            return Value(self.rng.choice(forms).format(a.text, b.text), "bool")
        dtype = self.rng.choice([*self.inputs, "int32", "bool"])
        a, b = self._operands(dtype, depth)
        forms = [f"({{}} {op} {{}})" for op in ("<", "<=", ">", ">=", "==", "!=")]
        forms += ["T.isnan({})", "T.isinf({})", "T.isfinite({})"] * (dtype in FLOATS)
        return Value(self.rng.choice(forms).format(a.text, b.text), "bool")
