"""Works out from the first lines where the records start and how they are written."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO, NoReturn

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._table.decimals import Decimals
from sparsetir.io._table.dialect import SEPARATORS, SPACES, Dialect, filled, is_name, is_number
from sparsetir.io._table.options import TableOptions
from sparsetir.io._table.reader import Column, Table
from sparsetir.io._text import Lines, lines_of

_SAMPLE_LINES = 200
_BANNER = re.compile(r"\s*%.*\bmatrix\s+(coordinate|array)\s+(real|int|pattern|compl)", re.I)
# "Route #5" is a name.
_COMMENTS_AMONG_NAMES = r"""(?m)("[^"\n]*")|^[ \t]*(?:#|%|//).*|[ \t](?:#|%|//) .*"""
_DATE_OR_TIME = re.compile(r"[0-9]+([-/.])[0-9]+\1[0-9]+.*|[0-9]+:[0-9]{2}.*")
# Between spaces, a header's "source node", "edge weight" and "time (s)" are one name each.
_INSIDE_A_NAME = re.compile(
    r"(?<=\bedge) +|(?<=\bunix) +| +(?=[(\[]|[12]\b|(node|vertex|id)\b(?! +[12]\b))", re.I
)


def refuse_as_ambiguous(line: Lines, other: str) -> NoReturn:
    cause = f"give skip_lines={line[0]} if it is {other}, or skip_lines=0 if it is data"
    raise FileFault(f"{quote(line[1])} is ambiguous: {cause}", line[0])


class Layout:
    """A file's `dialect`, its header's `names` if any, its first `rows`, the `first` of them as
    written, and the `comments` above it. `is_header` knows fields that can only be a header.
    """

    def __init__(
        self, stream: BinaryIO, options: TableOptions, is_header: Callable[[list[str]], bool]
    ) -> None:
        self._options, self._is_header = options, is_header
        self.comments: list[Lines] = []
        lines, number = [], None
        for number, text in lines_of(stream, options.skip_lines or 0):
            if "\0" in text:
                cause = "this is binary data, or UTF-16 without a byte order mark"
                raise FileFault(f"unknown format: {cause}", number)
            if _BANNER.match(text):
                raise FileFault("a Matrix Market banner must be whole, on the first line", number)
            style = Dialect(comments=_COMMENTS_AMONG_NAMES) if text[0].isalpha() else Dialect()
            if (content := style.without_comments(text)).strip():
                lines.append((number, content))
            elif len(self.comments) < _SAMPLE_LINES:
                self.comments.append((number, text.lstrip("#%/ \t")))
            if len(lines) == _SAMPLE_LINES:
                break
        if not lines:
            raise FileFault("the file has no data", number)
        self.dialect = _choose_dialect([text for _, text in lines], options.separator)
        # If all are bare separators, they stay for the error to quote.
        self._lines = [line for line in lines if any(self.dialect.split(line[1]))] or lines
        self._rows = [self.dialect.split(text) for _, text in self._lines]
        start, names, self.names_line = self._find_header()
        width = max(filled(names), filled(self._rows[start]))
        header, *self.rows = ((row + [""] * width)[:width] for row in (names, *self._rows[start:]))
        self.names, self.first = header if names else [], self._lines[start]
        self.comments = [comment for comment in self.comments if comment < self.first]

    def table(self, columns: list[Column]) -> Table:
        dialect, decimals = self.dialect, Decimals(self._options.decimal, self.dialect.separator)
        if any(column.kind is object for column in columns):
            dialect = replace(dialect, comments=_COMMENTS_AMONG_NAMES)
        return Table(columns, len(self.rows[0]), dialect, decimals)

    def _starts_with(self, test: Callable[[str], bool], row: list[str]) -> bool:
        chosen = [at for at in self._options.columns or () if not isinstance(at, str)]
        fields = [row[at] for at in chosen if at < len(row)] or [field for field in row if field]
        return len(fields) >= 2 and all(map(test, fields[:2]))

    def _holds_names(self) -> bool:
        """Whether the records start with names, and so look like a title or a header."""
        nodes, late = self._options.nodes, self._rows[len(self._rows) // 2 :]
        if nodes == "names":
            is_numeric = all(self._starts_with(is_number, row) for row in late)
            return self._options.skip_lines is not None or not is_numeric
        is_lone = len(self._rows) == 1 and self._options.skip_lines is None
        if nodes == "ids" or is_lone or self._starts_with(is_number, late[-1]):
            return False
        return 2 * sum(self._starts_with(is_name, row) for row in late) > len(late)

    def _find_header(self) -> tuple[int, list[str], int]:
        """Where the records start, the columns' names if any, and the line for errors."""
        lines, rows, skipped = self._lines, self._rows, self._options.skip_lines is not None
        if holds_names := self._holds_names():
            start = 1 if skipped else len(rows)
        else:
            numeric = (at for at, row in enumerate(rows) if self._starts_with(is_number, row))
            start = next(numeric, len(rows))
        for at in range(min(start, len(rows) - 1)):
            if names := self._known_names(lines[at], rows[at + 1], is_comment=False):
                if holds_names:
                    self._check_no_name_recurs(at)
                return at + 1, names, lines[at][0]
        if holds_names:
            width = len(rows[-1])
            table = (at for at, row in enumerate(rows) if len(row) == width and filled(row) > 1)
            self._check_no_name_recurs(start := 0 if skipped else next(table, 0))
        elif start == len(rows):
            cause = f"unknown format, or no data: expected numbers, found {quote(lines[0][1])}"
            hint = "" if self._options.nodes else "; if nodes have names, give nodes='names'"
            raise FileFault(cause + hint, lines[0][0])
        else:
            self._check_titles(start)
        for comment in reversed([line for line in self.comments if line[0] < lines[start][0]]):
            if names := self._known_names(comment, rows[start], is_comment=True):
                return start, names, comment[0]
        if holds_names or not (start and _fits(rows[start - 1], rows[start])):
            if start + 1 == len(rows) or not self._is_unknown_header(start, holds_names):
                return start, [], lines[start][0]
            start += 1
        return start, rows[start - 1], lines[start - 1][0]

    def _known_names(self, line: Lines, row: list[str], is_comment: bool) -> list[str]:
        """The fields of `line`, if it is surely the header of `row`."""
        text = re.sub(r"^\s*\w+: +", "", line[1])  # As in "Columns: from to".
        phrases = Dialect().split(_INSIDE_A_NAME.sub("_", text.strip()))
        splits = [Dialect(mark).split(text) for mark in (self.dialect.separator, *SEPARATORS)]
        for names in (self.dialect.split(line[1]), *splits, phrases):
            if self._is_header(names) and _fits(names, row):
                return names
        if len(row) == 3 < len(phrases) and self._is_header(phrases[:2]):
            return [*phrases[:2], " ".join(phrases[2:])]
        # A header that does not fit must not pass for a title, as "Links from A to B" may.
        names, is_spaced = splits[0], self.dialect.separator == SPACES
        runs = [phrases[at : at + 2] for at in range(3)] if is_spaced and names[3:] else [names]
        if not is_comment and any(map(self._is_header, runs)):
            cause = f"the header has {filled(names)} names, but the next line has {filled(row)}"
            raise FileFault(f"{cause} fields; give skip_lines={line[0]} and columns=", line[0])
        return []

    def _is_unknown_header(self, at: int, holds_names: bool) -> bool:
        """Whether what looks like the first record is a header. A doubt is an error."""
        line, (row, *rest) = self._lines[at], self._rows[at:]
        columns = list(zip(*(other for other in rest if len(other) == len(row)), strict=True))
        positions = [str(position) for position in range(len(row))]
        # pandas numbers the columns that have no names, and leaves that of its index empty.
        if row == ["", *positions[:-1]] and rest[0][0]:
            return True
        if self._options.skip_lines is not None or (holds_names and self._recurs(at)):
            return False
        is_spaced = self.dialect.separator == SPACES and "\t" not in line[1]
        if holds_names and row != positions:
            above = [row[at] for at, column in enumerate(columns) if all(map(is_number, column))]
            if above and not any(map(is_number, above)):
                return True
            if not above or is_spaced:
                refuse_as_ambiguous(line, "a title or a header")
        elif row == positions:
            # Too many graphs start with the edge (0, 1) to doubt that without a further sign.
            is_unlike = any(not any(map(str.isdigit, column)) for column in columns)
            repeats = rest.count(row)
            is_likely = not is_spaced and (repeats == 1 or (not repeats and len(row) > 2))
            if is_likely or (is_unlike and len(rest) > 1):
                refuse_as_ambiguous(line, "a header of column numbers, as pandas writes")
        elif len(rest) > 1 and not columns:
            refuse_as_ambiguous(line, "a line of sizes")
        return False

    def _recurs(self, at: int) -> bool:
        """Whether a line names a node that a later one names too."""
        words = filter(None if self._options.nodes == "names" else is_name, self._rows[at][:2])
        return not set(words).isdisjoint(field for row in self._rows[at + 1 :] for field in row)

    def _check_no_name_recurs(self, end: int) -> None:
        for at in filter(self._recurs, range(end)):
            refuse_as_ambiguous(self._lines[at], "a title")

    def _check_titles(self, start: int) -> None:
        """What is skipped must not be a damaged record, nor an edge between named nodes."""
        last_fitting = None
        for (number, text), fields in zip(self._lines[:start], self._rows, strict=False):
            words = [word for field in fields for word in field.split()]
            numbers = [w for w in words if re.match(r"[-+]?\d", w) and not _DATE_OR_TIME.match(w)]
            has_label = any(word.endswith((":", "=")) for word in words)
            fits = _fits(fields, self._rows[start])
            is_second_row = fits and last_fitting == number - 1
            if is_second_row or (2 * len(numbers) >= len(words) and not has_label):
                hint = f"if it is a title, give skip_lines={number}; if an edge, nodes='names'"
                raise FileFault(f"{quote(text)} is ambiguous: {hint}", number)
            last_fitting = number if fits else None


def _fits(names: list[str], row: list[str]) -> bool:
    is_table = sum(map(bool, names)) >= 2 and not any(name.endswith(":") for name in names)
    return is_table and filled(row) <= len(names) and filled(names) <= len(row)


def _choose_dialect(lines: list[str], separator: str | None) -> Dialect:
    mark = "'" if lines[-1].lstrip().startswith("'") else '"'
    if separator:
        return Dialect(separator, mark)

    def records_found(dialect: Dialect) -> tuple[int, int]:
        rows = [dialect.split(text) for text in lines]
        # Between names, a tab outranks the other separators, and they outrank spaces.
        stronger = {"\t": "(?!)", SPACES: r"[\t;|]|\D,|,\D"}.get(dialect.separator, "\t")
        may_name = not re.search(stronger, lines[-1].strip())
        tests = [is_number, is_name][: 1 + (may_name and sum(map(is_name, rows[-1])) >= 2)]
        found = sum(any(sum(map(test, row)) >= 2 for test in tests) for row in rows)
        return found, 0 if found else sum(len(row) >= 2 for row in rows)

    dialect = max((Dialect(separator, mark) for separator in SEPARATORS), key=records_found)
    tabs = Dialect("\t", mark)
    return tabs if dialect.separator == SPACES and _needs_tabs(lines, tabs) else dialect


def _needs_tabs(lines: list[str], tabs: Dialect) -> bool:
    """Tabs and spaces are one, unless cells hold words, or are empty under a name."""
    names: list[str] = []
    for row in map(tabs.split, lines):
        if not any(map(is_number, row)):
            names = row if any(row) else names
        elif len(row) > 1:
            has_words = any(field and not is_number(field.split()[0]) for field in row)
            has_gap = len(names) == len(row) and all(names) and not all(row)
            if has_gap or (has_words and sum(map(is_number, row)) >= 2):
                return True
    return False
