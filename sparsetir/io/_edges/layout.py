"""Works out from the first lines where the edges start and how they are written."""

import re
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
    lines = [line for line in lines if any(dialect.split_prose(line.text))]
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


def _read_sample(reader: TextReader, skip: int) -> tuple[list[Line], dict[int, Line], int]:
    """The first lines with fields, the last comment above each, and the edges declared."""
    lines: list[Line] = []
    comments: dict[int, Line] = {}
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
        elif comment := text.lstrip("#%/ \t"):
            comments[len(lines)] = Line(reader.line, comment)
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
    # Tabs and spaces are one, unless a column of text needs tabs to keep its words together.
    tabs = Dialect("\t", mark)
    if dialect.separator == SPACES:
        rows = [row for _, text in lines if sum(map(is_number, row := tabs.split_prose(text))) >= 2]
        if any(field and not is_number(field.split()[0]) for row in rows for field in row):
            return tabs
    return dialect


def _find_header(
    lines: list[Line], comments: dict[int, Line], dialect: Dialect, options: EdgeOptions
) -> tuple[int, list[str], int]:
    """Where the edges start in `lines`, the columns' names if any, and the line for errors."""
    rows = [dialect.split_prose(line.text) for line in lines]
    start = next((at for at, row in enumerate(rows) if _is_edge(row, options)), len(rows))
    for at in range(min(start, len(rows) - 1)):
        if names := _known_names(lines[at], rows[at + 1], dialect, options):
            return at + 1, names, lines[at].number
    if start == len(rows):
        raise FileFault(
            "unknown format, or no edges: expected two integer node ids on a line, "
            f"found {quote(lines[0].text)}",
            lines[0].number,
        )
    _check_titles(lines[:start], rows[start], dialect)
    if start in comments and (names := _known_names(comments[start], rows[start], dialect, None)):
        return start, names, comments[start].number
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
    line: Line, row: list[str], dialect: Dialect, options: EdgeOptions | None
) -> list[str]:
    """The fields of `line`, if it is surely a header. `options` is None for a comment."""
    for separator in (dialect.separator, *SEPARATORS):
        names = Dialect(separator).split_prose(line.text)
        wanted = options.columns if options else None
        if not names_the_ends(names, wanted):
            continue
        if _fits(names, row):
            return names
        # More words than a header has beside the two ends are prose: "Links from A to B".
        if options and separator == dialect.separator and (separator != SPACES or len(names) <= 3):
            raise FileFault(
                f"the header has {filled(names)} names, but the next line has {filled(row)} "
                f"fields; skip it with skip_lines={line.number}, and {COLUMNS_HINT}",
                line.number,
            )
    return []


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
