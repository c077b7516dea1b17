"""Reads sparse matrices from files."""

from sparsetir.io._load import load_matrix

__all__ = ["load_matrix"]
