"""What the constructs have declared in the function being parsed."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sparsetir._tvm.nodes import Expr, Var
from sparsetir.errors import ProgramError
from sparsetir.ir import Axis, SparseBuffer, SpIterVar


class DeclaredAxis:
    """An axis that learns its name when the parser assigns it to a variable."""

    _is_meta_class = True

    def __init__(self, **fields: Any) -> None:
        self._tirx_fields = fields
        self._tirx_axis: Axis | None = None

    @property
    def axis(self) -> Axis:
        if self._tirx_axis is None:
            name = getattr(self, "_tirx_meta_name", None)
            if name is None:
                raise ProgramError(
                    "this axis has no name; assign it to a variable, as in I = T.dense_fixed(n)"
                )
            self._tirx_axis = Axis(name, **self._tirx_fields)
        return self._tirx_axis

    @property
    def length(self) -> Expr:
        return self._tirx_fields["length"]

    @property
    def nnz(self) -> Expr:
        return self.axis.positions


@dataclass
class Scope:
    """A suite of statements. ``kind`` is function, iteration, init, block or control."""

    kind: str
    variables: tuple[SpIterVar, ...] = ()
    has_statements: bool = False
    has_init: bool = False
    has_attr: bool = False

    @property
    def holds_allocations(self) -> bool:
        return self.kind in ("function", "iteration", "block") and not self.has_statements


@dataclass
class Declarations:
    """``visible`` gives the values of the names in scope."""

    visible: Callable[[], dict[str, Any]] = dict
    axes: list[DeclaredAxis] = field(default_factory=list)
    buffers: dict[Var, SparseBuffer] = field(default_factory=dict)
    handles: dict[Var, str] = field(default_factory=dict)
    domains: dict[Var, tuple[Expr, Expr]] = field(default_factory=dict)
    loop_extents: dict[Var, Expr] = field(default_factory=dict)
    stand_ins: dict[Var, Expr] = field(default_factory=dict)
    searched: set[str] = field(default_factory=set)
    scopes: list[Scope] = field(default_factory=lambda: [Scope("function")])

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @property
    def variables(self) -> list[SpIterVar]:
        """The variables of the enclosing iterations, outermost first."""
        return [var for scope in self.scopes for var in scope.variables]

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()


_CURRENT: contextvars.ContextVar[Declarations | None] = contextvars.ContextVar(
    "declarations", default=None
)


@contextlib.contextmanager
def parsing(visible: Callable[[], dict[str, Any]]) -> Iterator[Declarations]:
    declarations = Declarations(visible)
    token = _CURRENT.set(declarations)
    try:
        yield declarations
    finally:
        _CURRENT.reset(token)


def is_parsing() -> bool:
    return _CURRENT.get() is not None


def current() -> Declarations:
    declarations = _CURRENT.get()
    if declarations is None:
        raise ProgramError(
            "sparse constructs work only in a function under sparsetir's @T.prim_func "
            "(from sparsetir.script import tir as T)"
        )
    return declarations
