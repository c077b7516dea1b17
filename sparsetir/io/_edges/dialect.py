"""Splits a line into fields."""

import csv
import re
from dataclasses import dataclass

from sparsetir.io._fault import FileFault, quote

SPACES = " "
# A comma comes late because it may be a decimal mark.
SEPARATORS = (";", "|", ",", SPACES, "\t")

_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([ed][+-]?[0-9]+)?", re.IGNORECASE)
# A spreadsheet's #N/A or #REF! is a damaged cell, and 5% is a damaged number.
_COMMENT = re.compile(
    r"""(?=["#%/])(?:("[^"\n]*")|(?<!\S)(?:#(?!N/A|NAME\?|[A-Z/0]+!)|%|//).*)""",
)
# NetworkX's write_edgelist ends each line with the edge's attributes.
_ATTRIBUTES = re.compile(r"\{'weight': (?:np\.\w+\()?([^\s(){}]+)\)?\}")


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def without_comments(text: str) -> str:
    """The same lines, with only their fields."""
    if "#" in text or "%" in text or "//" in text:
        text = _COMMENT.sub(lambda match: match[1] or "", text)
    if "{" in text:
        text = "".join(_ATTRIBUTES.split(text.replace("{}", "")))
    return text


def filled(fields: list[str]) -> int:
    """How many fields there are without the empty ones at the end."""
    return max((at + 1 for at, field in enumerate(fields) if field), default=0)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote_mark: str = '"'

    def split(self, text: str, line: int) -> list[str]:
        # Not str.split(), because a no-break space groups digits.
        if self.separator != "\t":
            text = text.replace("\t", " ").strip()
        if self.quote_mark in text:
            fields = self._split_quoted(text, line)
        elif self.separator == SPACES:
            return [field for field in text.split(" ") if field]
        else:
            fields = text.split(self.separator)
        return [field.strip() for field in fields]

    def split_prose(self, text: str) -> list[str]:
        """For a line that may be a title, whose quotes need not pair."""
        try:
            return self.split(text, 0)
        except FileFault:
            return self.split(text.replace(self.quote_mark, ""), 0)

    def _split_quoted(self, text: str, line: int) -> list[str]:
        if self.separator != SPACES:
            text = re.sub(f"{self.quote_mark} +", self.quote_mark, text)
        rows = csv.reader(
            [text],
            delimiter=self.separator,
            quotechar=self.quote_mark,
            skipinitialspace=True,
            strict=True,
        )
        try:
            return next(rows)
        except csv.Error:
            raise FileFault(f"the quotes in {quote(text)} do not enclose fields", line) from None
