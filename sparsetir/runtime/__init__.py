"""Calls a built kernel: matches the arguments, checks them, and launches. Needs no TVM."""

from sparsetir.runtime.archive import load
from sparsetir.runtime.kernel import Kernel

__all__ = ["Kernel", "load"]
