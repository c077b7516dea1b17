"""Schedules: steps that change how a function runs, and never what it computes."""

from sparsetir import script as _script  # noqa: F401  (Installs the printer.)
from sparsetir.schedule._schedule import Schedule
from sparsetir.schedule._trace import Trace
from sparsetir.schedule._wmma import WMMA, wmma

__all__ = ["WMMA", "Schedule", "Trace", "wmma"]
