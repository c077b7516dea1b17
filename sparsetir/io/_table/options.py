"""What a caller may say about a table of text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

from sparsetir.errors import InputError
from sparsetir.io._fault import FileFault


@dataclass(frozen=True)
class TableOptions:
    """None leaves a matter to the file."""

    separator: str | None = None
    decimal: str | None = None
    columns: Sequence[int | str] | None = None
    skip_lines: int | None = None
    nodes: str | None = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise InputError(f"{name} must be {expected}, not {value!r}")

    def check_unused(self, purpose: str) -> None:
        if given := [key for key, value in vars(self).items() if value is not None]:
            raise FileFault(f"{given[0]}= is for {purpose}, and this file is of another format")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _matches(pattern: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _are_columns(value: object) -> bool:
    return (
        isinstance(value, tuple | list)
        and (all(map(_is_count, value)) or all(isinstance(name, str) for name in value))
        and len(set(value)) == len(value) in (2, 3)
    )


_RULES = {
    "separator": (_matches("_|[^\\w.+\"'#%\r\n\0-]"), "one character, of no number or comment"),
    "decimal": (_matches("[.,]"), "'.' or ','"),
    "columns": (_are_columns, "two or three different names, or positions from 0"),
    "skip_lines": (_is_count, "an integer of at least 0"),
    "nodes": (_matches("ids|names"), "'ids' or 'names'"),
}
