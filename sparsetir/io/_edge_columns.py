"""Decides which columns hold an edge's source, target and weight."""

import re
from collections.abc import Sequence

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._table.dialect import is_number

COLUMNS_HINT = "give the source, the target and any weight as columns="
TIME = "(unix|epoch)?(time|timestamp|ts|date|datetime|epoch|year)(s|ms|utc)?"

_NODE = "(node|vertex)?(id|idx|index|name)?"
_NUMBERED = "(node|vertex|id)"
_SOURCE = "source|src|from|origin|start|row|sender"
_TARGET = "target|tgt|dst|dest|destination|to|end|col|column|receiver|recipient"
_MEASURES = "score|rating|cost|count|distance|length|capacity"
# Each pair names the two ends. Letters count only in pairs: the v of "i j v" is a value.
_ENDS = [
    (f"{_NODE}({_SOURCE}){_NODE}|{_NUMBERED}[1a]", f"{_NODE}({_TARGET}){_NODE}|{_NUMBERED}[2b]"),
    ("i", "j"),
    ("u", "v"),
]
# In order of preference.
_WEIGHTS = ["(edge)?weights?", f"w|wt|v|x|val|values?|data|{_MEASURES}", "(edge)?sign"]
_OTHER = f"|unnamed0|(edge)?(id|idx|index|key|type|label)|rel|relation|{TIME}"


def plain(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def _matching(pattern: str, names: list[str]) -> list[int]:
    without_units = (re.sub(r"(?<=.)[(\[].*[)\]]$", "", name) for name in names)
    return [at for at, name in enumerate(without_units) if re.fullmatch(pattern, plain(name))]


def _named_ends(names: list[str]) -> tuple[list[int], list[int]] | None:
    pairs = ((_matching(source, names), _matching(target, names)) for source, target in _ENDS)
    return next(filter(all, pairs), None)


def names_the_ends(names: list[str], wanted: Sequence[int | str] | None) -> bool:
    """Whether these fields can only be a header."""
    if wanted and isinstance(wanted[0], str):
        return {plain(str(name)) for name in wanted} <= set(map(plain, names))
    return _named_ends(names) is not None


def choose_columns(
    names: list[str], rows: list[list[str]], wanted: Sequence[int | str] | None, line: int
) -> tuple[int, ...]:
    """`names` is the header, if any, and `rows` are the first edges, all of one width."""
    numeric = [at for at in range(len(rows[0])) if any(is_number(row[at]) for row in rows)]
    if wanted:
        columns = tuple(_find(column, names, len(rows[0]), line) for column in wanted)
        if len(set(columns)) < len(columns):
            raise FileFault(f"columns={wanted!r} names one column twice", line)
        return columns
    ends = _named_ends(names)
    found = _by_name(names, *ends, numeric) if ends else _by_position(names, rows, numeric)
    if found is None:
        shown = quote(", ".join(names or rows[0]))
        raise FileFault(f"the columns {shown} are ambiguous; {COLUMNS_HINT}", line)
    return found


def _find(column: int | str, names: list[str], width: int, line: int) -> int:
    if not isinstance(column, str):
        if column >= width:
            raise FileFault(f"there is no column {column}: they are 0 to {width - 1}", line)
        return int(column)
    matches = [at for at, name in enumerate(names) if plain(name) == plain(column)]
    if len(matches) != 1:
        header = f"the header {quote(', '.join(names))}" if names else "a header, but there is none"
        raise FileFault(f"expected one column named {column!r} in {header}", line)
    return matches[0]


def _by_name(
    names: list[str], sources: list[int], targets: list[int], numeric: list[int]
) -> tuple[int, ...] | None:
    ends = (*sources, *targets)
    if len(ends) > 2:
        return None
    for pattern in _WEIGHTS:
        if weights := [at for at in _matching(pattern, names) if at not in ends]:
            return (*ends, *weights) if len(weights) == 1 else None
    # Numbers under an unknown name may be weights or not. Only a row number goes unnamed.
    others = [at for at in _matching(_OTHER, names) if at == 0 or names[at]]
    return None if set(numeric) - {*ends, *others} else ends


def _by_position(
    names: list[str], rows: list[list[str]], numeric: list[int]
) -> tuple[int, ...] | None:
    width = len(rows[0])
    # A table may start further right, or after the unnamed row numbers of pandas and R.
    first = next(at for at in range(width) if (names[at] if names else any(r[at] for r in rows)))
    columns = tuple(range(first, min(first + 3, width)))
    if len(columns) < 2 or set(numeric) - set(range(first + 3)):
        return None
    # The names may be a title's words, so they can raise a doubt but not settle one.
    sources, targets = (set(_matching(pattern, names)) for pattern in _ENDS[0])
    weights = set(_matching(_WEIGHTS[0], names))
    others = {at for at in _matching(_OTHER, names) if names[at] and len(columns) == 3}
    if sources - {first} or targets - {first + 1} or weights - {first + 2} or others & {*columns}:
        return None
    return columns
