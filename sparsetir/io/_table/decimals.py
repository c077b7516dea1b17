"""Reads numbers that may have a decimal point or a decimal comma."""

import re

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._table.dialect import is_number

_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_THOUSANDS_IN_TEXT = re.compile(r"(?<![0-9])[1-9][0-9]{0,2}[.,][0-9]{3}(?![0-9eE])")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([., '\xa0\u202f])[0-9]{3}(\1[0-9]{3})*([.,][0-9]*)?")
_HINT = "give the decimal mark as decimal='.' or decimal=','"


class Decimals:
    """Learns a file's decimal mark from its numbers. Digits may be grouped only if it is given."""

    def __init__(self, given: str | None, separator: str) -> None:
        self.mark = given
        self.is_certain = self._is_given = given is not None
        # Semicolons come from the countries in which 1.234 is a whole number.
        self._trusts_points = separator != ";"
        self._doubt: FileFault | None = None

    def pointed(self, word: str, name: str, line: int, is_real: bool) -> str:
        """The word with a decimal point and no groups, if it is a number."""
        grouped = _GROUPED.fullmatch(word)
        if grouped and self._is_given and grouped[1] != self.mark:
            word = word.replace(grouped[1], "")
        elif grouped and not _MAY_BE_THOUSANDS.fullmatch(word):
            raise FileFault(f"the {name} {quote(word)} has grouped digits; {_HINT}", line)
        marks = [mark for mark in word if mark in ".,"]
        if len(marks) != 1 or not is_number(word):
            return word
        self._learn(marks[0], word, name, line, is_real)
        return word.replace(",", ".")

    def may_settle(self, text: str) -> bool:
        """Whether a number in `text` may remove a doubt, so that each has to be parsed here."""
        if self.is_certain or not self._doubt:
            return False
        return str(self.mark) in _THOUSANDS_IN_TEXT.sub("", text)

    def check_settled(self) -> None:
        if self._doubt and not self.is_certain:
            raise self._doubt

    def _learn(self, mark: str, word: str, name: str, line: int, is_real: bool) -> None:
        if self.mark not in (None, mark):
            hint = "" if self._is_given else f" on earlier lines; if digits are grouped, {_HINT}"
            cause = f"has {mark!r}, but the decimal mark is {self.mark!r}{hint}"
            raise FileFault(f"the {name} {quote(word)} {cause}", line)
        self.mark = mark
        if not _MAY_BE_THOUSANDS.fullmatch(word):
            self.is_certain = True
        elif not (self._doubt or (mark == "." and is_real and self._trusts_points)):
            self._doubt = FileFault(f"the {name} {quote(word)} is ambiguous; {_HINT}", line)
