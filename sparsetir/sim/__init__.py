"""Runs CUDA source on the CPU, and checks and counts every access."""

from sparsetir.sim._profile import BufferProfile, LaunchProfile, Profile, Traffic, Work
from sparsetir.sim._region import Region
from sparsetir.sim._simulator import Simulator

__all__ = ["BufferProfile", "LaunchProfile", "Profile", "Region", "Simulator", "Traffic", "Work"]
