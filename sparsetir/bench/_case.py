"""What an operator's benchmark hands to the runner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sparsetir.bench._check import Reference

Call = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """One input at one size. Every call allocates and returns its own output."""

    # The table's leading columns, by heading. The first names the input.
    labels: dict[str, str | int]
    reference: Reference
    ours: Call
    # Each peer's ways of doing the job, such as index types. The fastest one counts.
    peers: dict[str, list[Call]]
