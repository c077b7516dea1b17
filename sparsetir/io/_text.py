"""Reads lines and numbers from text, strictly, and knows which line each came from."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import BinaryIO

from sparsetir.io._fault import FileFault, quote

# One or more whole lines, and the number of the first.
Lines = tuple[int, str]

LONGEST_LINE = 1 << 20
_REAL = re.compile(
    r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([ed][+-]?[0-9]{1,9})?|inf|infinity|nan)",
    re.IGNORECASE | re.ASCII,
)


def chunks_of(stream: BinaryIO, after: int = 0, longest: int = LONGEST_LINE) -> Iterator[Lines]:
    """The text after the line `after`, with LF between lines. Each call starts from the top."""
    import webencodings  # Binary files are read without it.

    stream.seek(0)
    # The first chunks are small, since a header needs no more.
    sizes = itertools.chain((1 << 12, 1 << 14, 1 << 16), itertools.repeat(LONGEST_LINE // 4))
    blocks = itertools.takewhile(bool, map(stream.read, sizes))
    # Escapes keep two names in another encoding distinct, and spoil a number.
    pieces, _ = webencodings.iter_decode(blocks, "utf-8", errors="backslashreplace")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, pending = 1, ""
    for piece in map(newlines.decode, itertools.chain(pieces, "\n")):
        if len(pending) + len(piece.partition("\n")[0]) > longest:
            raise FileFault(f"the line is longer than {longest:,} characters", line)
        whole, ending, rest = piece.rpartition("\n")
        if ending:
            text, pending, count = pending + whole, "", piece.count("\n")
            if (skipped := max(after + 1 - line, 0)) < count:
                yield line + skipped, text.split("\n", skipped)[-1]
            line += count
        pending += rest


def lines_of(stream: BinaryIO, after: int = 0, longest: int = LONGEST_LINE) -> Iterator[Lines]:
    """The lines that are not blank, one at a time."""
    for first, chunk in chunks_of(stream, after, longest):
        yield from (line for line in enumerate(chunk.split("\n"), first) if line[1].strip())


def parse_integer(word: str, name: str, line: int) -> int:
    """Takes 3.0 and 1e+05 too, as NumPy, R and spreadsheets write whole numbers."""
    if len(word) < 19 and word.isascii() and word.isdigit():
        return int(word)
    value = Decimal(_checked(word, name, line))
    if value != value.to_integral_value():
        raise FileFault(f"the {name} {quote(word)} is not an integer", line)
    if value.copy_abs() >= 2**63:
        raise FileFault(f"the {name} {quote(word)} is past the limit of 64-bit integers", line)
    return int(value)


def parse_real(word: str, name: str, line: int) -> float:
    value = float(_checked(word, name, line))
    if math.isinf(value) and "inf" not in word.lower():
        raise FileFault(f"the {name} {quote(word)} is past the limit of float64", line)
    return value


def _checked(word: str, name: str, line: int) -> str:
    if not _REAL.fullmatch(word):
        hint = "; write it with a decimal point and no commas" if "," in word else ""
        raise FileFault(f"the {name} {quote(word)} is not a number{hint}", line)
    return word.lower().replace("d", "e")  # Fortran writes 1.5D+03.
