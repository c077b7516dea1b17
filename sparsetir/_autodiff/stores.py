"""A program as a list of stores, each with the iterations, loops and tests around it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.errors import ProgramError
from sparsetir.ir import SparseIteration, SpIterVar
from sparsetir.ir.iteration import decode_iteration, encode_iteration, is_iteration
from sparsetir.ir.program import Program
from sparsetir.transform.reduction import Update, as_update

# An iteration, a loop or a test.
Frame: TypeAlias = SparseIteration | Stmt | Expr


@dataclass(frozen=True, eq=False)
class Store:
    """``statement`` numbers the top-level statement that it is in."""

    stmt: Stmt
    frames: tuple[Frame, ...]
    statement: int

    @property
    def buffer(self) -> Var:
        return self.stmt.buffer

    @property
    def indices(self) -> list[Expr]:
        return list(self.stmt.indices)

    @property
    def update(self) -> Update | None:
        return as_update(self.stmt)

    @property
    def value(self) -> Expr:
        """What is stored, or for an update what is added."""
        return self.stmt.value if (update := self.update) is None else update.value

    @property
    def variables(self) -> list[SpIterVar]:
        return [v for f in self.frames if isinstance(f, SparseIteration) for v in f.sp_iter_vars]

    @property
    def inputs(self) -> list[Expr]:
        """The expressions that it evaluates, but for an update's own element."""
        bounds = [x for f in self.frames if isinstance(f, tirx.For) for x in (f.min, f.extent)]
        tests = [frame for frame in self.frames if isinstance(frame, Expr)]
        return [self.value, *self.indices, *bounds, *tests]

    @property
    def name(self) -> str:
        return next((f.name for f in self.frames[::-1] if isinstance(f, SparseIteration)), "")

    def refusal(self, reason: str) -> ProgramError:
        where = f" in iteration {self.name!r}" if self.name else ""
        text = str(self.stmt).strip().splitlines()[-1]
        return ProgramError(
            f"grad cannot differentiate this statement{where}: {reason}\n    {text}"
        )

    def around(self, body: Stmt, name: str) -> Stmt:
        """``body`` at the same points. A variable is spatial if all its stores tell it apart."""
        stores = rewrite.find(body, tirx.BufferStore)
        pending: list[SpIterVar] = []

        def closed(body: Stmt) -> Stmt:
            variables = tuple(
                replace(
                    v, is_reduction=not all(rewrite.uses(list(s.indices), [v.var]) for s in stores)
                )
                for v in pending
            )
            pending.clear()
            return encode_iteration(SparseIteration(name, variables, body)) if variables else body

        for frame in reversed(self.frames):
            if isinstance(frame, SparseIteration):
                pending[:0] = frame.sp_iter_vars
            elif isinstance(frame, tirx.For):
                body = nodes.with_loop(nodes.with_kind(frame, nodes.SERIAL), body=closed(body))
            else:
                body = nodes.guarded([frame], closed(body))
        return rewrite.renew(closed(body))


def stores_of(program: Program) -> list[Store]:
    """The program must have no init, and no buffer of an inner scope."""
    return [
        store
        for number, stmt in enumerate(nodes.statements(program.body))
        for store in _under(stmt, (), number, program)
    ]


def _under(stmt: Stmt, frames: tuple[Frame, ...], number: int, program: Program) -> Iterator[Store]:
    if isinstance(stmt, tirx.BufferStore):
        yield Store(stmt, frames, number)
        return
    if is_iteration(stmt):
        iteration = decode_iteration(stmt, program.axes)
        inner = [(iteration.body, (*frames, iteration))]
    elif isinstance(stmt, tirx.For):
        inner = [(stmt.body, (*frames, stmt))]
    elif isinstance(stmt, tirx.IfThenElse):
        test = stmt.condition
        inner = [(stmt.then_case, (*frames, test)), (stmt.else_case, (*frames, tirx.Not(test)))]
    else:
        kind = {"While": "a while loop", "SBlockRealize": "a block"}.get(type(stmt).__name__)
        text = str(stmt).strip().splitlines()[0]
        raise ProgramError(f"grad cannot differentiate {kind or 'this statement'}:\n    {text}")
    for body, around in inner:
        for child in nodes.statements(body):
            yield from _under(child, around, number, program)
