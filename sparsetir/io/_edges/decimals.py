"""Reads numbers that may have a decimal point or a decimal comma."""

import re

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._text import parse_real

_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_THOUSANDS_IN_TEXT = re.compile(r"(?<![0-9])[1-9][0-9]{0,2}[.,][0-9]{3}(?![0-9eE])")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([., '\xa0\u202f])[0-9]{3}(\1[0-9]{3})*([.,][0-9]*)?")
_HINT = "give load_matrix the decimal mark as decimal='.' or decimal=','"


class Decimals:
    """Learns a file's decimal mark from its numbers. Digits may be grouped only if it is given."""

    def __init__(self, given: str | None, separator: str) -> None:
        self.mark = given
        self.is_certain = self._is_given = given is not None
        # Semicolons come from the countries in which 1.234 is a whole number.
        self._trusts_points = separator != ";"
        self._doubt: FileFault | None = None

    def parse(self, word: str, name: str, line: int) -> float:
        grouped = _GROUPED.fullmatch(word)
        if grouped and self._is_given and grouped[1] != self.mark:
            word = word.replace(grouped[1], "")
        elif grouped and not _MAY_BE_THOUSANDS.fullmatch(word):
            raise FileFault(f"the {name} {quote(word)} has grouped digits; {_HINT}", line)
        value = parse_real(word, name, line, marks=".,")
        if mark := next((mark for mark in ".," if mark in word), None):
            self._learn(mark, word, name, line)
        return value

    def may_settle(self, text: str) -> bool:
        """Whether a number in `text` may remove a doubt, so that each has to be parsed here."""
        if self.is_certain or not self._doubt:
            return False
        return str(self.mark) in _THOUSANDS_IN_TEXT.sub("", text)

    def check_settled(self) -> None:
        if self._doubt and not self.is_certain:
            raise self._doubt

    def _learn(self, mark: str, word: str, name: str, line: int) -> None:
        if self.mark not in (None, mark):
            hint = "" if self._is_given else f" on earlier lines; if digits are grouped, {_HINT}"
            raise FileFault(
                f"the {name} {quote(word)} has {mark!r}, but the decimal mark is "
                f"{self.mark!r}{hint}",
                line,
            )
        self.mark = mark
        if not _MAY_BE_THOUSANDS.fullmatch(word):
            self.is_certain = True
        elif not (self._doubt or (mark == "." and name == "weight" and self._trusts_points)):
            self._doubt = FileFault(f"the {name} {quote(word)} is ambiguous; {_HINT}", line)
