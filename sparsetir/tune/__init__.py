"""Finds the fastest of several ways to do one job, and remembers it."""

from sparsetir.tune._records import Record
from sparsetir.tune._search import search

__all__ = ["Record", "search"]
