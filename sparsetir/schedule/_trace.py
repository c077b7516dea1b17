"""The record of a schedule's steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparsetir.errors import ScheduleError
from sparsetir.ir import SpIterVar
from sparsetir.schedule._handles import BlockRef, IterationRef, LoopRef

_PREFIXES = {BlockRef: "b", LoopRef: "l", IterationRef: "it", SpIterVar: "v"}


@dataclass(frozen=True, eq=False)
class Step:
    primitive: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """``value`` with each handle in it changed."""
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    return change(value) if type(value) in _PREFIXES else value


def _handles(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(value, found.append)
    return found


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class Trace:
    """The steps that a schedule has taken. ``str`` gives them as Python."""

    def __init__(self, steps: tuple[Step, ...] = ()) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    def apply_to_schedule(self, sch: Any, remove_postproc: bool = False) -> None:
        """Takes the same steps on another schedule."""
        twins: dict[Any, Any] = {}

        def twin(handle: Any) -> Any:
            return twins.get(_identity(handle), handle)

        for step in self._steps:
            if remove_postproc and step.primitive == "enter_postproc":
                break
            kwargs = {name: _argument(value, twin) for name, value in step.kwargs.items()}
            result = getattr(sch, step.primitive)(
                *(_argument(x, twin) for x in step.args), **kwargs
            )
            old, new = _handles(step.result), _handles(result)
            if len(old) != len(new):
                raise ScheduleError(
                    f"{step.primitive} gave {len(old)} results when the trace was made, and gives "
                    f"{len(new)} here"
                )
            twins.update(zip(map(_identity, old), new, strict=True))

    def __str__(self) -> str:
        names: dict[Any, _Name] = {}

        def name(handle: Any) -> _Name:
            return names.setdefault(
                _identity(handle), _Name(f"{_PREFIXES[type(handle)]}{len(names)}")
            )

        lines = []
        for step in self._steps:
            args = [repr(_argument(value, name)) for value in step.args]
            args += [f"{key}={_argument(value, name)!r}" for key, value in step.kwargs.items()]
            target = f"{_mapped(step.result, name)!r} = " if _handles(step.result) else ""
            lines.append(f"{target}sch.{step.primitive}({', '.join(args)})")
        return "\n".join(lines)

    def show(self) -> None:
        print(self)


def _argument(value: Any, change: Callable[[Any], Any]) -> Any:
    return _mapped(value, change) if _handles(value) else value


def _identity(handle: Any) -> Any:
    """An iteration's variables are also reached through ``get``, as other objects."""
    return handle.var if isinstance(handle, SpIterVar) else handle
