"""Works out from the first lines where the edges start and how they are written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparsetir.io._edges.columns import COLUMNS_HINT, choose_columns, names_the_ends
from sparsetir.io._edges.dialect import (
    SEPARATORS,
    SPACES,
    Dialect,
    filled,
    is_number,
    without_comments,
)
from sparsetir.io._edges.options import EdgeOptions
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._matrix_market import BANNER
from sparsetir.io._text import TextReader, parse_integer

_SAMPLE_LINES = 200
# SNAP's files have this comment.
_EDGE_COUNT = re.compile(r"\W*Nodes:\s*[0-9]+\s+Edges:\s*([0-9]+)\s*", re.IGNORECASE)
_DATE_OR_TIME = re.compile(r"[0-9]+([-/.])[0-9]+\1[0-9]+.*|[0-9]+:[0-9]{2}.*")


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    # Every edge has this many fields, and perhaps empty ones after them.
    width: int
    columns: tuple[int, ...]
    has_header: bool
    declared_edges: int
    first_edges: list[Line]


def read_layout(reader: TextReader, options: EdgeOptions) -> Layout:
    lines, comments, declared_edges = _read_sample(reader, options.skip_lines or 0)
    dialect = _choose_dialect(lines, options)
    # If all are bare separators, they stay for the error to quote.
    lines = [line for line in lines if any(dialect.split_prose(line.text))] or lines
    start, names, names_line = _find_header(lines, comments, dialect, options)
    edges = lines[start:]
    rows = [dialect.split_prose(line.text) for line in edges]
    width = max(filled(names), filled(rows[0]))
    columns = choose_columns(
        _padded(names, width) if names else [],
        [_padded(row, width) for row in rows],
        options.columns,
        names_line,
    )
    width = max(width, max(columns) + 1)
    return Layout(dialect, width, columns, bool(names), declared_edges, edges)


def _padded(fields: list[str], width: int) -> list[str]:
    return (fields + [""] * width)[:width]


def _read_sample(reader: TextReader, skip: int) -> tuple[list[Line], list[Line], int]:
    """The first lines with fields, the first comments, and the edges declared."""
    lines: list[Line] = []
    comments: list[Line] = []
    declared_edges = 0
    while len(lines) < _SAMPLE_LINES and (text := reader.next_raw_line()) is not None:
        if reader.line <= skip:
            continue
        if "\0" in text:
            raise FileFault(
                "unknown format: this is binary data, or UTF-16 without a byte order mark",
                reader.line,
            )
        if BANNER.match(text):
            raise FileFault("a Matrix Market banner must be the first line", reader.line)
        if not declared_edges and (count := _EDGE_COUNT.fullmatch(text)):
            declared_edges = parse_integer(count[1], "number of edges", reader.line)
            check_size(0, 0, declared_edges, reader.line)
        if (content := without_comments(text)).strip():
            lines.append(Line(reader.line, content))
        elif len(comments) < _SAMPLE_LINES:
            comments.append(Line(reader.line, text.lstrip("#%/ \t")))
    if not lines:
        raise FileFault("the file has no edges", reader.line)
    return lines, comments, declared_edges


def _choose_dialect(lines: list[Line], options: EdgeOptions) -> Dialect:
    mark = "'" if lines[-1].text.lstrip().startswith("'") else '"'
    if options.separator:
        return Dialect(options.separator, mark)

    def edges_found(dialect: Dialect) -> int:
        return sum(sum(map(is_number, dialect.split_prose(text))) >= 2 for _, text in lines)

    dialect = max((Dialect(separator, mark) for separator in SEPARATORS), key=edges_found)
    tabs = Dialect("\t", mark)
    return tabs if dialect.separator == SPACES and _needs_tabs(lines, tabs) else dialect


def _needs_tabs(lines: list[Line], tabs: Dialect) -> bool:
    """Tabs and spaces are one, unless cells hold words, or are empty under a name."""
    names: list[str] = []
    for _, text in lines:
        row = tabs.split_prose(text)
        if not any(map(is_number, row)):
            names = row if any(row) else names
        elif len(row) > 1:
            has_words = any(field and not is_number(field.split()[0]) for field in row)
            has_gap = len(names) == len(row) and all(names) and not all(row)
            if has_gap or (has_words and sum(map(is_number, row)) >= 2):
                return True
    return False


def _find_header(
    lines: list[Line], comments: list[Line], dialect: Dialect, options: EdgeOptions
) -> tuple[int, list[str], int]:
    """Where the edges start in `lines`, the columns' names if any, and the line for errors."""
    rows = [dialect.split_prose(line.text) for line in lines]
    start = next((at for at, row in enumerate(rows) if _is_edge(row, options)), len(rows))
    for at in range(min(start, len(rows) - 1)):
        if names := _known_names(lines[at], rows[at + 1], dialect, options.columns):
            return at + 1, names, lines[at].number
        _check_no_header(rows[at], rows[at + 1], lines[at].number, dialect, options)
    if start == len(rows):
        raise FileFault(
            "unknown format, or no edges: expected lines that start with two integer node ids, "
            f"found {quote(lines[0].text)}",
            lines[0].number,
        )
    _check_titles(lines[:start], rows[start], dialect)
    for comment in reversed(comments):
        is_above = comment.number < lines[start].number
        if is_above and (names := _known_names(comment, rows[start], dialect, options.columns)):
            return start, names, comment.number
    if start and _fits(rows[start - 1], rows[start]):
        return start, rows[start - 1], lines[start - 1].number
    return start, [], lines[start].number


def _is_edge(row: list[str], options: EdgeOptions) -> bool:
    positions = [at for at in options.columns or () if not isinstance(at, str) and at < len(row)]
    ends = [row[at] for at in positions] or [field for field in row if field]
    return len(ends) >= 2 and all(map(is_number, ends[:2]))


def _fits(names: list[str], row: list[str]) -> bool:
    is_table = sum(map(bool, names)) >= 2 and not any(name.endswith(":") for name in names)
    return is_table and filled(row) <= len(names) and filled(names) <= len(row)


def _known_names(
    line: Line, row: list[str], dialect: Dialect, wanted: Sequence[int | str] | None
) -> list[str]:
    """The fields of `line`, if it is surely the header of `row`."""
    for separator in (dialect.separator, *SEPARATORS):
        names = Dialect(separator).split_prose(line.text)
        if names_the_ends(names, wanted) and _fits(names, row):
            return names
    return []


def _check_no_header(
    names: list[str], row: list[str], line: int, dialect: Dialect, options: EdgeOptions
) -> None:
    """A header that does not fit must not pass for a title, as "Links from A to B" may."""
    is_prose = dialect.separator == SPACES and len(names) > 3
    if names_the_ends(names, options.columns) and not is_prose:
        raise FileFault(
            f"the header has {filled(names)} names, but the next line has {filled(row)} fields; "
            f"if that line is right, skip the header with skip_lines={line}, and {COLUMNS_HINT}",
            line,
        )


def _check_titles(titles: list[Line], edge: list[str], dialect: Dialect) -> None:
    """What is skipped must not be a damaged edge, nor an edge between named nodes."""
    last_fitting = None
    for number, text in titles:
        fields = dialect.split_prose(text)
        words = [word for field in fields for word in field.split()]
        numbers = [w for w in words if re.match(r"[-+]?\d", w) and not _DATE_OR_TIME.fullmatch(w)]
        has_label = any(word.endswith((":", "=")) for word in words)
        is_second_row = _fits(fields, edge) and last_fitting == number - 1
        if is_second_row or (2 * len(numbers) >= len(words) and not has_label):
            raise FileFault(
                f"{quote(text)} is ambiguous: an edge starts with two integer node ids; if this "
                f"is a title, give load_matrix skip_lines={number}",
                number,
            )
        last_fitting = number if _fits(fields, edge) else None
