"""Reads records: a chunk at a time through NumPy, and by line where that cannot tell."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import check_size
from sparsetir.io._table.decimals import Decimals
from sparsetir.io._table.dialect import SPACES, STRICT, Dialect, filled
from sparsetir.io._text import Lines, lines_of, parse_integer, parse_real

# Stands for a character that must keep NumPy from reading its field as a number.
_SPOILER = "x"
# Separates fields that have lost their quotes.
_UNIT_SEPARATOR = "\x1f"


class Column(NamedTuple):
    name: str
    at: int
    # np.int64, np.float64, or object for text.
    kind: type
    # Ends the message about a field that is no such number.
    advice: str = ""


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    # Every record has this many fields, and perhaps empty ones after them.
    width: int
    dialect: Dialect = STRICT
    # None allows decimal points only.
    decimals: Decimals | None = None

    @property
    def record(self) -> np.dtype:
        return np.dtype([(column.name, column.kind) for column in self.columns])

    def read(self, chunks: Iterable[Lines]) -> np.ndarray:
        return np.concatenate([np.empty(0, self.record), *self.read_each(chunks)])

    def read_each(self, chunks: Iterable[Lines]) -> Iterator[np.ndarray]:
        count = 0
        for line, text in chunks:
            text = self.dialect.without_comments(text)
            records = self._parse_at_once(text)
            records = self._parse_by_line(text, line) if records is None else records
            check_size(0, 0, count := count + len(records), line)
            yield records
        if self.decimals:
            self.decimals.check_settled()

    def line_of(self, record: int, stream: BinaryIO, after: int) -> int:
        """The line of a record, for an error. The table starts after the line `after`."""
        is_filled = re.compile(rf"[^\s{re.escape(self.dialect.separator)}\"']").search
        uncommented = self.dialect.without_comments
        lines = (line for line, text in lines_of(stream, after) if is_filled(uncommented(text)))
        return next(itertools.islice(lines, record, None), after) if record >= 0 else after

    def _parse_by_line(self, chunk: str, first: int) -> np.ndarray:
        """The records, or the first fault with its line."""
        records = []
        for line, text in enumerate(chunk.split("\n"), first):
            # Where digits cannot be grouped, a no-break space is a space.
            fields = self.dialect.split(text, line) if self.decimals else text.split()
            if not any(fields):
                continue
            if len(fields) != self.width and not filled(fields) <= self.width < len(fields):
                names = " ".join(column.name for column in self.columns)
                expected = f"{self.width} fields" if self.decimals else repr(names)
                raise FileFault(f"expected {expected}, found {quote(text)}", line)
            records.append(tuple(self._parse(fields[it.at], it, line) for it in self.columns))
        return np.array(records, self.record)

    def _parse(self, word: str, column: Column, line: int) -> float | str:
        if not word:
            raise FileFault(f"the {column.name} is missing", line)
        if column.kind is object:
            return word
        word, is_real = word.replace("\N{MINUS SIGN}", "-"), column.kind is np.float64
        if self.decimals and not word.isdigit():
            word = self.decimals.pointed(word, column.name, line, is_real)
        try:
            return (parse_real if is_real else parse_integer)(word, column.name, line)
        except FileFault as fault:
            raise FileFault(fault.cause + column.advice, line) from None

    def _parse_at_once(self, text: str) -> np.ndarray | None:
        """None means that the lines need a closer look, not that they are wrong."""
        if "\0" in text or (self.decimals and self.decimals.may_settle(text)):
            return None
        delimiter = None if self.dialect.separator == SPACES else self.dialect.separator
        if self.decimals and self.dialect.quote_mark in text:
            delimiter = _UNIT_SEPARATOR
            try:
                text = "\n".join(map(delimiter.join, self.dialect.rows(text)))
            except csv.Error:
                return None
        if delimiter:  # NumPy skips empty lines, but not those that hold separators.
            text = re.sub(f"\n[{re.escape(delimiter)} \t]+(?=\n)", "", f"\n{text}\n")
        # NumPy would split at these, with which spreadsheets group digits.
        elif "\xa0" in text or "\u202f" in text:
            return None
        if not text.strip():
            return np.empty(0, self.record)
        mark = self.decimals.mark if self.decimals else "."
        pointed = text if mark == "." else text.replace(".", _SPOILER)
        if mark == "," != delimiter:
            pointed = pointed.replace(",", ".")
        loose = not self.decimals or self.decimals.is_certain
        records = load_records(pointed, self.columns, self.width, delimiter, loose)
        names = [column for column in self.columns if column.kind is object]
        if records is None or not names:
            return records
        if pointed != text:  # The change of decimal mark must not reach the names.
            records[[it.name for it in names]] = load_records(text, names, self.width, delimiter)
        return records if all(all(map(str.strip, records[it.name])) for it in names) else None


def load_records(
    text: str, columns: Sequence[Column], width: int, delimiter: str | None, loose: bool = True
) -> np.ndarray | None:
    """What NumPy reads from the lines, if it is surely right. `loose` takes 3.0 for 3."""
    lines = text.strip("\n").split("\n")
    # Unlike usecols, a type for every column makes NumPy count the fields of each line.
    types: list[tuple[str, type | str]]
    types = [(f" {at}", "U1") for at in range(max(width, len(lines[0].split(delimiter))))]
    for integer in (np.int64, np.float64) if loose else (np.int64,):
        for name, at, kind, _ in columns:
            types[at] = (name, integer if kind is np.int64 else kind)
        # Older NumPy truncates 1.5 in an integer column, with only a warning.
        with suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
            records = np.loadtxt(lines, types, comments=None, delimiter=delimiter, ndmin=1)
            break
    else:
        return None
    for name, _, kind, _ in columns:
        values = records[name]
        # A real that overflows becomes Inf, and a large integer may have been rounded.
        if kind is np.float64 and np.isinf(values).any():
            return None
        if kind is np.int64 and (values != values.clip(1 - 2**53, 2**53 - 1).round()).any():
            return None
    if any((records[name] != "").any() for name, _ in types[width:]):
        return None
    return records[[it.name for it in columns]].astype([(it.name, it.kind) for it in columns])
