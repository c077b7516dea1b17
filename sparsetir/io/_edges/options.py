"""What a caller may say about an edge list."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from sparsetir.errors import InputError


@dataclass(frozen=True)
class EdgeOptions:
    """None leaves a matter to the file."""

    separator: str | None = None
    decimal: str | None = None
    columns: Sequence[int | str] | None = None
    skip_lines: int | None = None

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("separator", _is_separator, "one character that is no part of a number or a comment"),
            ("decimal", lambda mark: isinstance(mark, str) and mark in (".", ","), "'.' or ','"),
            ("columns", _are_columns, "two or three different names, or positions from 0"),
            ("skip_lines", _is_count, "an integer of at least 0"),
        ):
            value = getattr(self, name)
            if value is not None and not is_valid(value):
                raise InputError(f"{name} must be {expected}, not {value!r}")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_separator(value: object) -> bool:
    is_character = isinstance(value, str) and len(value) == 1
    return is_character and not str(value).isalnum() and str(value) not in ".+-\"'#%\r\n\0"


def _are_columns(value: object) -> bool:
    return (
        isinstance(value, tuple | list)
        and (all(map(_is_count, value)) or all(isinstance(name, str) for name in value))
        and len(set(value)) == len(value) in (2, 3)
    )
