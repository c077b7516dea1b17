"""Runs of schedule steps that several operators take."""

from typing import Any

from sparsetir.schedule import Schedule


def has_block(sch: Schedule, name: str) -> bool:
    return any(sch.get(block).name_hint == name for block in sch.get_child_blocks("root"))


def vectorize_last(sch: Schedule, block: Any) -> None:
    sch.vectorize(sch.get_loops(block)[-1])
