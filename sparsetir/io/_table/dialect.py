"""Splits lines into fields."""

import csv
import re
from dataclasses import dataclass
from functools import partial

from sparsetir.io._fault import FileFault, quote

SPACES = " "
# A comma comes late because it may be a decimal mark.
SEPARATORS = (";", "|", ",", SPACES, "\t")
# A spreadsheet's #N/A or #REF! is a damaged cell, and 5% is a damaged number.
_COMMENTS = r"""(?=["#%/])(?:("[^"\n]*")|(?<!\S)(?:#(?!N/A|NAME\?|[A-Z/0]+!)|%|//).*)"""
_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([ed][+-]?[0-9]+)?", re.IGNORECASE)
# NetworkX's write_edgelist ends each line with the edge's attributes.
_ATTRIBUTES = re.compile(r"\{'weight': (?:np\.\w+\()?([^\s(){}]+)\)?\}")


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def is_name(field: str) -> bool:
    """Whether a field is text, and not numbers that another separator divides."""
    numbers = list(map(is_number, field.split()))
    return any(map(str.isalpha, field)) and not numbers[0] and sum(numbers) < 2


def filled(fields: list[str]) -> int:
    """How many fields there are without the empty ones at the end."""
    return max((at + 1 for at, field in enumerate(fields) if field), default=0)


@dataclass(frozen=True)
class Dialect:
    separator: str = SPACES
    quote_mark: str = '"'
    # What its first group matches is kept.
    comments: str = _COMMENTS

    def without_comments(self, text: str) -> str:
        """The same lines, with only their fields."""
        if "#" in text or "%" in text or "//" in text:
            text = re.sub(self.comments, lambda match: match[1] or "", text)
        return "".join(_ATTRIBUTES.split(text.replace("{}", ""))) if "{" in text else text

    def rows(self, text: str) -> list[list[str]]:
        """Each line's fields. Raises `csv.Error` for stray quotes."""
        mark, separator = self.quote_mark, self.separator
        if separator != "\t":
            text = text.replace("\t", " ")
        if separator != SPACES:
            text = re.sub(f"(?m){mark} +(?={re.escape(separator)}|$)", mark, text)
        lines = text.split("\n")
        reader = partial(csv.reader, skipinitialspace=True, strict=True)
        rows = list(reader(lines, delimiter=separator, quotechar=mark))
        if len(rows) != len(lines):
            raise csv.Error("a field spans lines")
        return rows

    def split(self, text: str, line: int | None = None) -> list[str]:
        """A line's fields. With no `line`, it may be a title, whose quotes need not pair."""
        try:
            [row] = self.rows(text if self.separator == "\t" else text.strip())
        except csv.Error:
            if line is None and self.quote_mark in text:
                return self.split(text.replace(self.quote_mark, ""))
            cause = "has a field that is too long, or quotes that do not enclose fields"
            raise FileFault(f"{quote(text)} {cause}", line) from None
        return [field.strip() for field in row]


# That of Matrix Market and PLY.
STRICT = Dialect(comments="()%.*")
