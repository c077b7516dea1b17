"""Random trees of axes with their structures, and buffers over them."""

import math
from dataclasses import dataclass

import numpy as np

from tests.kernels.structures import offsets
from tests.random_programs.numbers import INTEGERS


@dataclass(frozen=True, eq=False)
class Axis:
    """``positions`` counts those of all rows, and ``width`` those of one row of a fixed axis."""

    name: str
    kind: str
    parent: "Axis | None"
    positions: int
    width: int | None = None

    @property
    def chain(self):
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def is_sparse(self):
        return self.kind.startswith("sparse")


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    axes: list


class Declarations:
    """Values are small integers, so that sums are exact in any order.

    A ``wide`` program has any type and idtype, and also the values at the edges of its type.
    """

    def __init__(self, rng, wide):
        self.rng, self.wide = rng, wide
        self.parameters, self.arguments, self.lines, self.axes = [], {}, [], []
        self.dtype = rng.choice(["float32", "float32", "float32", "float64", "int32"])
        self.idtypes = rng.choice([["int32"]] * 4 + [["int64"], ["int32", "int64"]])
        if wide:
            self.dtype = rng.choice([*INTEGERS, "float32", "float32", "float32", "float64"])
            self.idtypes = rng.choice([self.idtypes] * 3 + [["int32", "int16", "uint8", "uint32"]])
        self.roots = [self._root() for _ in range(rng.randint(2, 3))]
        for _ in range(rng.randint(1, 4)):
            parents = [axis for axis in self.axes if len(axis.chain) < 4]
            self._child(rng.choice([*parents, parents[-1], parents[-1]]))
        self.inputs = [self._parameter(name, -3, 3, self.dtype) for name in "ABC"]
        self.ids = self._parameter("Ids", -1, 5, "int32")
        self.outputs = [self._parameter(name, 50, 99, self.dtype) for name in "YZ"]

    def temporary(self, name):
        buffer = Buffer(name, self._buffer_axes())
        self.lines.append(f"{name} = T.alloc_sparse_buffer({self._storage(buffer, self.dtype)})")
        return buffer

    def _size(self, name, value):
        if self.rng.random() < 0.4:
            return str(value)
        dtypes = [dtype for dtype in self.idtypes if dtype in ("int32", "int64")]
        self.parameters.append(f"{name}: T.{self.rng.choice(dtypes)}")
        self.arguments[name] = value
        return name

    def _array(self, name, values, dtype):
        self.parameters.append(name)
        self.arguments[name] = np.array(values, object).astype(dtype)
        return name

    def _root(self):
        name, length = f"I{len(self.axes)}", self.rng.choice([1, 2, 3, 4, 4, 5, 5])
        size, idtype = self._size(f"len_{name}", length), self.rng.choice(self.idtypes)
        self.lines.append(f'{name} = T.dense_fixed({size}, "{idtype}")')
        self.axes.append(Axis(name, "dense_fixed", None, length, length))
        return self.axes[-1]

    def _child(self, parent):
        rng, name = self.rng, f"J{len(self.axes)}"
        kind = rng.choice(["dense_variable", "sparse_fixed", "sparse_variable", "sparse_variable"])
        length, idtype = rng.randint(3, 5), rng.choice(self.idtypes)
        width = rng.randint(1, 3) if kind == "sparse_fixed" else None
        counts = [width or rng.choice([0, 1, 2, 3, 3]) for _ in range(parent.positions)]
        axis = Axis(name, kind, parent, sum(counts), width)
        sizes = self._size(f"len_{name}", length), self._size(f"nnz_{name}", width or sum(counts))
        arrays = [] if width else [self._array(f"indptr_{name}", offsets(counts), idtype)]
        options = f'"{idtype}"'
        if axis.is_sparse:
            is_sorted, repeats = rng.random() < 0.7, rng.random() < 0.25
            draw = rng.choices if repeats else rng.sample
            rows = [(sorted if is_sorted else list)(draw(range(length), k=n)) for n in counts]
            arrays.append(self._array(f"indices_{name}", [c for r in rows for c in r], idtype))
            options += f", sorted={is_sorted}"
        arguments = f"{parent.name}, ({', '.join(sizes)}), ({', '.join(arrays)}), {options}"
        self.lines.append(f"{name} = T.{kind}({arguments})")
        self.axes.append(axis)

    def _buffer_axes(self):
        axes = self.rng.choice(self.axes).chain
        others = [root for root in self.roots if root is not axes[0]]
        if len(axes) < 4 and self.rng.random() < 0.5:
            places = [0, len(axes), len(axes)] + [-1] * (axes[-1].kind == "sparse_fixed")
            axes.insert(self.rng.choice(places), self.rng.choice(others))
        return axes

    def _storage(self, buffer, dtype):
        default = self.rng.choice([None, None, 2])
        names = ", ".join(axis.name for axis in buffer.axes)
        return f'[{names}], "{dtype}", default_value={default}'

    def _element(self, low, high, dtype):
        if self.wide and self.rng.random() < 0.06:
            if dtype in INTEGERS:
                return self.rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max])
            return self.rng.choice([np.nan, np.inf, -np.inf, -0.0])
        return self.rng.randint(0 if dtype.startswith("u") else low, high)

    def _parameter(self, name, low, high, dtype):
        buffer, handle = Buffer(name, self._buffer_axes()), name.lower()
        parents = {axis.parent for axis in buffer.axes}
        count = math.prod(axis.positions for axis in buffer.axes if axis not in parents)
        self._array(handle, [self._element(low, high, dtype) for _ in range(count)], dtype)
        if parents == {None} and self.rng.random() < 0.3:
            shape = "".join(f"{axis.name}.length, " for axis in buffer.axes)
            self.lines.append(f'{name} = T.match_buffer({handle}, ({shape}), "{dtype}")')
        else:
            self.lines.append(
                f"{name} = T.match_sparse_buffer({handle}, {self._storage(buffer, dtype)})"
            )
        return buffer
