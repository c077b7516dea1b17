"""Random iterations. Serial order defines each of them, so any two executors must agree."""

import itertools

from tests.random_programs.expressions import Expressions, Variable

MOST_VARIABLES = 4
UPDATES = ["{0} += {1}"] * 4 + ["{0} = T.max({0}, {1})", "{0} = T.min({0}, {1})", "{0} = {1}"]


def _indented(lines):
    return [f"    {line}" for line in lines]


class Statements:
    def __init__(self, rng, declared):
        self.rng, self.declared = rng, declared
        self.expressions, self.numbers = Expressions(rng, declared), itertools.count()

    def function_body(self):
        lines = self._define_temporary() if self.rng.random() < 0.35 else []
        for _ in range(self.rng.choice([1, 2, 2])):
            output = self.rng.choice(self.declared.outputs)
            lines += self._iteration([], output)
            self.expressions.readable.append(output)
        return lines

    def _define_temporary(self):
        """Temporaries start undefined, so this iteration writes every element."""
        temporary = self.declared.temporary("Tmp")
        head, variables = self._header([], temporary.axes, spatial=True)
        element = f"Tmp[{', '.join(v.name for v in variables if not v.is_reduction)}]"
        value = self.expressions.value(variables)
        body = [f"{element} = {value}"]
        if len(variables) > len(temporary.axes):
            init = f"    {element} = {self.expressions.constant()}"
            body = ["with T.init():", init, f"{element} += {value}"]
        self.expressions.readable += [temporary] * 3
        return [head, *_indented(body)]

    def _header(self, enclosing, wanted, spatial=False):
        """Walks the ``wanted`` axes and maybe more. With ``spatial``, just the former are S."""
        rng, variables, groups = self.rng, [], []
        for number in range(max(len(wanted) + rng.randint(0, 2), 1)):
            known = [*enclosing, *variables]
            if len(known) >= MOST_VARIABLES and variables and number >= len(wanted):
                break
            axis, parent, entry = self._entry(known, wanted[number : number + 1])
            chance = 0.3 if number < len(wanted) else 0.75
            is_reduction = number >= len(wanted) if spatial else rng.random() < chance
            can_fuse = variables and parent is variables[-1] and entry == axis.name
            if can_fuse and rng.random() < 0.3:
                groups[-1].append(entry)
            else:
                groups.append([entry])
            variables.append(Variable(f"v{next(self.numbers)}", axis, parent, is_reduction))
        axes = ", ".join(g[0] if len(g) == 1 else f"T.fuse({', '.join(g)})" for g in groups)
        letters = "".join("SR"[variable.is_reduction] for variable in variables)
        names = ", ".join(variable.name for variable in variables)
        label = f"it{next(self.numbers)}"
        return f'with T.sp_iter([{axes}], "{letters}", "{label}") as [{names}]:', variables

    def _entry(self, known, wanted):
        """An axis that can come next, the variable that it hangs from, and its text."""
        latest = {variable.axis: variable for variable in known}
        attachable = [axis for axis in self.declared.axes if len(axis.chain) == 2]
        if known and not wanted and self.rng.random() < 0.15:
            axis, parent = self.rng.choice(attachable), self.rng.choice(list(latest.values()))
            return axis, parent, f"T.attach({axis.name}, {parent.axis.name})"
        children = [axis for axis in self.declared.axes if axis.parent in latest]
        unwalked = [axis for axis in children * 4 + self.declared.roots if axis not in latest]
        axis = self.rng.choice(wanted or unwalked or self.declared.roots)
        return axis, latest.get(axis.parent), axis.name

    def _iteration(self, enclosing, output):
        rng = self.rng
        wanted = rng.choice([output, output, *self.declared.inputs]).axes
        nests = len(enclosing) < 3 and rng.random() < 0.25
        head, own = self._header(enclosing, [] if enclosing else wanted[: 1 if nests else None])
        variables = [*enclosing, *own]
        if nests:
            body = self._nest(variables, output)
        elif rng.random() < 0.65:
            body = self._reduction(enclosing, own, output)
        else:
            body = self._updates(self.expressions.access(output, variables), variables, output)
        return [head, *_indented(body)]

    def _nest(self, variables, output):
        element = self.expressions.access(output, variables)
        if self.rng.random() < 0.6:
            after = [f"{element} += {self.expressions.small(variables)}"]
            return self._iteration(variables, output) + after * self.rng.randint(0, 1)
        total = f"total{next(self.numbers)}"
        head, own = self._header(variables, [])
        return [
            f"{total}: T.{self.declared.dtype} = {self.expressions.constant()}",
            head,
            *_indented(self._updates(total, [*variables, *own], output)),
            self.rng.choice(UPDATES).format(element, total),
        ]

    def _reduction(self, enclosing, own, output):
        visible = {v for v in own if not v.is_reduction}
        visible |= {v for v in own if v.axis.is_sparse and self.rng.random() < 0.15}
        for variable in reversed(own):
            if variable in visible:
                visible.add(variable.parent)
        in_init = enclosing + [variable for variable in own if variable in visible]
        element = self.expressions.access(output, in_init, plain=0.9)
        start = self.rng.choice([self.expressions.constant(), self.expressions.small(in_init)])
        updates = self._updates(element, [*enclosing, *own], output)
        return ["with T.init():", f"    {element} = {start}", *updates]

    def _updates(self, element, variables, output):
        rng, expressions = self.rng, self.expressions
        update = rng.choice(UPDATES)
        lines = [update.format(element, expressions.value(variables, avoid=[output]))]
        kind = rng.random()
        if kind < 0.1:
            # One point reads what another wrote. A sum of this kind would outgrow float32.
            lines = [f"{element} = {expressions.access(output, variables, plain=0.3)} + 1"]
        elif kind < 0.2:
            name = f"at{next(self.numbers)}"
            lookup = f"{name} = {expressions.access(self.declared.ids, variables)}"
            more = [*variables, *[Variable(name, None, None, False)] * 3]
            lines = [lookup, update.format(element, expressions.value(more, avoid=[output]))]
        if self.declared.wide and rng.random() < 0.15:
            bounds = rng.choice(["2", "1, -1, -1", "0, -3, -2", "1, 4, 2", "2, 0", "0"])
            lines = [f"for step{next(self.numbers)} in range({bounds}):", *_indented(lines)]
        if rng.random() < 0.25:
            lines = [f"if {expressions.condition(variables)}:", *_indented(lines)]
            if rng.random() < 0.3:
                lines += ["else:", f"    {update.format(element, expressions.small(variables))}"]
        return lines
