"""Random subscripts, values and conditions over some variables."""

from dataclasses import dataclass

from tests.random_programs.declarations import Axis


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    axis: Axis
    parent: "Variable | None"
    is_reduction: bool


class Expressions:
    """``readable`` lists the buffers whose every element is defined."""

    def __init__(self, rng, declared):
        self.rng, self.declared, self.readable = rng, declared, list(declared.inputs)

    def access(self, buffer, variables, plain=0.8):
        """With probability ``plain``, a subscript is a bare variable, its axis's if possible."""
        subscripts = []
        for axis in buffer.axes:
            own = [variable for variable in variables if variable.axis is axis]
            if variables and self.rng.random() < plain:
                subscripts.append(self.rng.choice(own or variables).name)
            else:
                subscripts.append(self._coordinate(variables, buffer is not self.declared.ids))
        return f"{buffer.name}[{', '.join(subscripts)}]"

    def _coordinate(self, variables, from_data):
        if not variables:
            return str(self.rng.randint(0, 2))
        a, b = (self.rng.choice(variables).name for _ in range(2))
        forms = [a, a, "0", f"{a} + 1", f"{a} - 1", f"{a} // 2", f"{a} % 2", f"3 - {a}"]
        forms += [f"{a} + {b}", f"({a} - {b}) // 2"]
        if from_data and self.rng.random() < 0.2:
            read = self.access(self.declared.ids, variables)
            forms = [read, read, f"{read} + {a}", f"{read} * 2", f"{read} % 3", f"{a} // {read}"]
            return self.rng.choice(forms) if self.declared.wide else read
        return self.rng.choice(forms)

    def constant(self):
        return f"T.{self.declared.dtype}({self.rng.randint(-2, 2)})"

    def small(self, variables):
        """A value that no earlier statement has made larger."""
        kind = self.rng.random()
        if kind < 0.15 or not variables:
            return self.constant()
        if kind < 0.3:
            return f'T.cast({self.rng.choice(variables).name}, "{self.declared.dtype}")'
        return self.access(self.rng.choice(self.declared.inputs), variables)

    def value(self, variables, avoid=()):
        """A value that does not depend on the buffers to ``avoid``."""
        source = self.rng.choice([buffer for buffer in self.readable if buffer not in avoid])
        a, b = self.access(source, variables), self.small(variables)
        forms = [a, f"{a} * {b}", f"{a} * {b}", f"({a} - {b})", f"T.max({a}, {b})"]
        return self.rng.choice([*forms, f"T.if_then_else({self.condition(variables)}, {a}, {b})"])

    def condition(self, variables):
        a, b = (self.rng.choice(variables).name for _ in range(2))
        load = self.access(self.rng.choice(self.declared.inputs), variables)
        forms = [f"{a} < 2", f"{a} % 2 == 0", f"{a} + {b} != 2", f"{load} > 0"]
        first, second = self.rng.sample(forms, 2)
        return self.rng.choice([first, first, f"{first} and {second}", f"{first} or {second}"])
