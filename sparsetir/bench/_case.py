"""What an operator's benchmark hands to the runner."""

from collections.abc import Callable
from dataclasses import dataclass, field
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
    # Printed under the tables, such as why a peer is missing.
    notes: list[str] = field(default_factory=list)
    # Cases with a title get a table and a mean of their own.
    title: str = ""
    # For a job whose result is no array: what the reference checks in its place.
    proof: Call | None = None

    def add_peer(self, name: str, prepare: Callable[[], list[Call]]) -> None:
        """Adds a peer that may not work on this machine, or else a note that says why not."""
        try:
            calls = prepare()
            for call in calls:
                call()
        except Exception as error:  # Another project's compiler or extension may raise anything.
            cause = str(error).strip().partition("\n")[0]
            self.notes.append(f"{name} could not run here: {type(error).__name__}: {cause}")
        else:
            self.peers[name] = calls
