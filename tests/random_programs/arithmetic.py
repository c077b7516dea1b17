"""Seeded kernels over vectors, for every type, operator, function and form of loop."""

import itertools
import random
import textwrap

import ml_dtypes
import numpy as np

from tests.kernels.snippets import source
from tests.random_programs import as_python
from tests.random_programs.numbers import (
    DTYPES,
    FLOATS,
    Numbers,
    Value,
    awkward_values,
    numpy_type,
)

# The most units in the last place by which a library function may be off.
_ULPS = {"float16": 1, "bfloat16": 1, "float32": 5, "float64": 5}


class ArithmeticProgram:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.count, self.numbers = rng.choice([19, 32, 37]), itertools.count()
        self.arrays, self.rounded = {}, set()
        inputs = {dtype: [] for dtype in [*rng.sample(DTYPES, 2), rng.choice(["int32", "float32"])]}
        for dtype, names in inputs.items():
            for _ in range(2):
                names.append(
                    self._array("In", dtype, rng.choices(awkward_values(dtype), k=self.count))
                )
        self.expressions = Numbers(rng, inputs)
        # A lone store is what gets vectorised.
        self.bodies = [self._block(0), self._block(rng.choice([0, 1, 2]))]
        length = rng.choice(["n", self.count])
        lines = [f"I = T.dense_fixed({length})"]
        lines += [
            f'{name} = T.match_sparse_buffer({name.lower()}, (I,), "{array.dtype.name}")'
            for name, array in self.arrays.items()
        ]
        for k, body in enumerate(self.bodies):
            lines += [f'with T.sp_iter([I], "S", "it{k}") as [i]:', textwrap.indent(body, "    ")]
        parameters = ", ".join([*map(str.lower, self.arrays), "n: T.int32"])
        self.source = source(parameters, "\n".join(lines))

    def run(self, kernel):
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        kernel(**arrays, n=self.count)
        return arrays

    def in_numpy(self):
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        for body in self.bodies:
            as_python.run(body, arrays, self.count)
        return arrays

    def assert_same(self, actual, expected, label):
        for name, wanted in expected.items():
            got, dtype = actual[name], wanted.dtype.name
            if dtype in FLOATS:
                got, wanted = got.astype("float64"), wanted.astype("float64")
            message = f"{name}, {label}, of\n{self.source}"
            if name not in self.rounded:
                np.testing.assert_array_equal(got, wanted, err_msg=message)
                continue
            ends = ml_dtypes.finfo(numpy_type(dtype))
            close = {"rtol": float(ends.eps), "atol": float(ends.smallest_subnormal)}
            close = {key: bound * _ULPS[dtype] for key, bound in close.items()}
            np.testing.assert_allclose(got, wanted, err_msg=message, **close)

    def _array(self, role, dtype, values):
        name = f"{role}{next(self.numbers)}"
        with np.errstate(over="ignore"):
            self.arrays[name] = np.array(values, numpy_type(dtype))
        return name

    def _dtype(self):
        return self.rng.choice([*self.expressions.inputs] * 6 + DTYPES)

    def _block(self, depth):
        known = list(self.expressions.names)
        lines = [self._local() for _ in range(self.rng.randint(0, 2) if depth else 0)]
        forms = [self._branch, self._loop, self._while, self._scatter] if depth else [self._store]
        lines += [self.rng.choice([*forms, self._store])(depth - 1) for _ in range(1 + (depth > 1))]
        self.expressions.names = known
        return "\n".join(lines)

    def _inner(self, depth):
        return textwrap.indent(self._block(depth), "    ")

    def _value(self, dtype):
        return self.expressions.value(dtype, self.rng.randint(1, 3))

    def _local(self):
        name, value = f"t{next(self.numbers)}", self._value(self._dtype())
        self.expressions.names += [Value(name, value.dtype, value.fusable, value.any_zero)] * 2
        return f"{name}{self.rng.choice(['', f': T.{value.dtype}'])} = {value.text}"

    def _store(self, _):
        dtype = self._dtype()
        name = self._array("Out", dtype, [1] * self.count)
        if dtype in FLOATS and self.rng.random() < 0.35:
            self.rounded.add(name)
            return f"{name}[i] = {self.expressions.rounded(dtype, self.rng.randint(0, 1)).text}"
        if dtype in FLOATS or dtype == "bool" or self.rng.random() < 0.5:
            return f"{name}[i] = {self._value(dtype).text}"
        return f"{name}[i] = {name}[i] * T.{dtype}(3) + {self._value(dtype).text}"

    def _scatter(self, _):
        dtype = self.rng.choice(["int32", "uint32", "int64", "int8"])
        element = f"{self._array('Out', dtype, [1] * self.count)}[{self.expressions.subscript(1)}]"
        form = self.rng.choice(["{0} += {1}", "{0} = T.max({0}, {1})", "{0} = {1}"])
        return form.format(element, self._value(dtype).text)

    def _branch(self, depth):
        text = f"if {self._value('bool').text}:\n{self._inner(depth)}"
        return f"{text}\nelse:\n{self._inner(depth)}" if self.rng.random() < 0.4 else text

    def _jump(self):
        if self.rng.random() < 0.7:
            return ""
        test, jump = self._value("bool").text, self.rng.choice(["break", "continue"])
        return f"    if {test}:\n        {jump}\n"

    def _small(self):
        forms = [self.rng.randint(-4, 6), "i % 5", "n - 30", f"{self._value('int32').text} % 7 - 2"]
        return str(self.rng.choice(forms))

    def _loop(self, depth):
        name, step = (
            f"q{next(self.numbers)}",
            self.rng.choice([1, 2, -1, -1, -3, "(i % 2 * 3 - 2)"]),
        )
        bounds = [self._small(), self._small(), str(step)][: self.rng.choice([1, 2, 3, 3])]
        self.expressions.names += [Value(name, "int32")] * 3
        text = f"for {name} in range({', '.join(bounds)}):\n{self._jump()}{self._inner(depth)}"
        del self.expressions.names[-3:]
        return text

    def _while(self, depth):
        name = f"w{next(self.numbers)}"
        self.expressions.names.append(Value(name, "int32"))
        test = f"{name} < 4 and {self._value('bool').text}"
        head = f"{name} = T.int32(0)\nwhile {test}:\n    {name} += T.int32(1)\n"
        return head + self._jump() + self._inner(depth)
