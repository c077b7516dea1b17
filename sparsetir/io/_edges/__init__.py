"""Reads edge lists."""

from sparsetir.io._edges.options import EdgeOptions
from sparsetir.io._edges.reader import read_edge_list

__all__ = ["EdgeOptions", "read_edge_list"]
