"""What a schedule hands out. A handle names its subject, so it outlives other steps."""

from dataclasses import dataclass

from sparsetir._tvm.nodes import Var


@dataclass(frozen=True, eq=False)
class BlockRef:
    function: str
    name: str

    def __repr__(self) -> str:
        return f"<block {self.name}>"


@dataclass(frozen=True, eq=False)
class LoopRef:
    function: str
    var: Var

    def __repr__(self) -> str:
        return f"<loop {self.var.name}>"


@dataclass(frozen=True, eq=False)
class IterationRef:
    function: str
    name: str

    def __repr__(self) -> str:
        return f"<sparse iteration {self.name}>"
