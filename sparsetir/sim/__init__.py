"""Runs CUDA source on the CPU and checks every access."""

from sparsetir.sim._region import Region
from sparsetir.sim._simulator import Simulator

__all__ = ["Region", "Simulator"]
