"""Reads lines and numbers from text, strictly, and knows which line each came from."""

import bisect
import codecs
import io
import math
import re
import warnings
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np

from sparsetir.io._fault import FileFault, quote

_LONGEST_LINE = 1 << 20
_CHUNK_CHARACTERS = 1 << 20
_COMMENT = "%"
_INTEGER = re.compile(r"[+-]?[0-9]+")
_REAL = re.compile(
    r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([ed][+-]?[0-9]+)?|inf|infinity|nan)",
    re.IGNORECASE | re.ASCII,
)
_PLAIN_INTEGERS = b"0123456789+- \t\n"
_PLAIN_REALS = _PLAIN_INTEGERS + b".eE"


def encoding_of(head: bytes) -> str:
    """The encoding of a file that starts with these bytes."""
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_utf16 else "utf-8-sig"


def parse_integer(word: str, name: str, line: int) -> int:
    if not _INTEGER.fullmatch(word):
        raise FileFault(f"the {name} {quote(word)} is not an integer", line)
    # The length comes first because int() refuses thousands of digits.
    if len(word) > 100 or abs(int(word)) >= 2**63:
        raise FileFault(f"the {name} {quote(word)} is past the limit of 64-bit integers", line)
    return int(word)


def parse_real(word: str, name: str, line: int, marks: str = ".") -> float:
    """`marks` are the decimal marks to accept."""
    if not word:
        raise FileFault(f"the {name} is missing", line)
    pointed = word.replace(",", ".") if "," in marks else word
    if not _REAL.fullmatch(pointed):
        hint = "; write it with a decimal point and no commas" if "," in pointed else ""
        raise FileFault(f"the {name} {quote(word)} is not a number{hint}", line)
    value = float(pointed.lower().replace("d", "e"))  # Fortran writes 1.5D+03.
    if math.isinf(value) and "inf" not in word.lower():
        raise FileFault(f"the {name} {quote(word)} is past the limit of float64", line)
    return value


@dataclass(frozen=True)
class Table:
    """The records of a file, one to a line."""

    records: np.ndarray
    first_line: int
    # For each blank or comment line, the number of records before it.
    gaps: list[int]

    def line_of(self, record: int) -> int:
        return self.first_line + record + bisect.bisect_right(self.gaps, record)


class TextReader:
    """A text file in UTF-8 or UTF-16, with any line ending."""

    def __init__(self, stream: BinaryIO) -> None:
        encoding = encoding_of(stream.read(2))
        stream.seek(0)
        # Comments may be in any encoding, and a replaced byte in a number is refused later.
        self._text = io.TextIOWrapper(stream, encoding, errors="replace")
        self.line = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._text.close()

    def next_raw_line(self, longest: int = _LONGEST_LINE) -> str | None:
        """The next line without its ending; None at the end of the file."""
        if not (text := self._text.readline(longest + 1)):
            return None
        self.line += 1
        if len(text) > longest:
            raise FileFault(f"the line is longer than {longest:,} characters", self.line)
        return text.removesuffix("\n")

    def next_line(self, longest: int = _LONGEST_LINE) -> str | None:
        """The next line that is not blank, stripped; None at the end of the file."""
        while (text := self.next_raw_line(longest)) is not None:
            if text := text.strip():
                return text
        return None

    def next_content(self) -> str | None:
        """The next line that holds more than a comment, without its comment."""
        while (text := self.next_line()) is not None:
            if text := text.partition(_COMMENT)[0]:
                return text
        return None

    def read_integers(self, name: str, count: int) -> np.ndarray:
        """Reads a line of exactly `count` integers."""
        if count == 0:
            return np.empty(0, np.int64)
        text = self.next_line(longest=_LONGEST_LINE + 32 * count)
        if text is None:
            raise FileFault(f"the file is cut short: {name} is missing", self.line)
        numbers = _parse_plain([text], np.dtype(np.int64), _PLAIN_INTEGERS)
        if numbers is None:
            numbers = np.array([parse_integer(w, f"{name} item", self.line) for w in text.split()])
        if len(numbers) != count:
            raise FileFault(f"{name} has {len(numbers)} items; expected {count}", self.line)
        return numbers

    def read_table(self, fields: np.dtype, count: int) -> Table:
        """Reads the rest of the file, which must be exactly `count` records."""
        first_line = self.line + 1
        gaps: list[int] = []
        chunks = [np.empty(0, fields)]
        found = 0
        while found <= count and (text := self.next_chunk()):
            lines = text.removesuffix("\n").split("\n")
            records = _parse_plain(lines, fields, _PLAIN_REALS)
            if records is None or len(records) != len(lines):
                records, chunk_gaps = _parse_by_line(lines, fields, self.line + 1)
                gaps += [found + gap for gap in chunk_gaps]
            chunks.append(records)
            found += len(records)
            self.line += len(lines)
        table = Table(np.concatenate(chunks), first_line, gaps)
        if found > count:
            raise FileFault(
                f"more entries follow the {count} that the header declares", table.line_of(count)
            )
        if found < count:
            raise FileFault(
                f"the file is cut short: the header declares {count} entries, "
                f"but it ends after {found}",
                self.line,
            )
        return table

    def next_chunk(self) -> str:
        """Many whole lines, which the caller adds to `line`."""
        text = self._text.read(_CHUNK_CHARACTERS)
        rest_of_line = self._text.readline(_LONGEST_LINE + 1)
        if len(rest_of_line) > _LONGEST_LINE:
            raise FileFault(
                f"the line is longer than {_LONGEST_LINE:,} characters",
                self.line + text.count("\n") + 1,
            )
        return text + rest_of_line


def load_records(
    lines: list[str], dtype: np.dtype, delimiter: str | None = None
) -> np.ndarray | None:
    """What NumPy reads from the lines, if it can."""
    try:
        # Older NumPy truncates 1.5 in an integer column, with only this warning.
        with warnings.catch_warnings(action="error", category=DeprecationWarning):
            return np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=1)
    except (ValueError, DeprecationWarning):
        return None


def _parse_plain(lines: list[str], dtype: np.dtype, alphabet: bytes) -> np.ndarray | None:
    """The fast path. None means that the lines need a closer look, not that they are wrong."""
    text = "".join(lines)
    if not text.strip() or text.encode().translate(None, alphabet):
        return None
    if (numbers := load_records(lines, dtype)) is None:
        return None
    # A real that overflows becomes Inf, and the lowest integer has no negative to mirror it.
    columns = (numbers[name] for name in dtype.names or ())
    suspect = any((np.isinf(column) | (column == -(2**63))).any() for column in columns)
    return None if suspect else numbers


def _parse_by_line(
    lines: list[str], fields: np.dtype, first_line: int
) -> tuple[np.ndarray, list[int]]:
    """The records and the gaps between them, or the first fault with its line."""
    names = fields.names or ()
    parsers = [parse_integer if fields[name].kind == "i" else parse_real for name in names]
    records: list[tuple[float, ...]] = []
    gaps = []
    for line, text in enumerate(lines, first_line):
        words = text.partition(_COMMENT)[0].split()
        if not words:
            gaps.append(len(records))
        elif len(words) != len(names):
            raise FileFault(f"expected '{' '.join(names)}', found {quote(text)}", line)
        else:
            columns = zip(parsers, words, names, strict=True)
            records.append(tuple(parse(word, name, line) for parse, word, name in columns))
    return np.array(records, fields), gaps
