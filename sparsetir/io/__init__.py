"""Reads sparse matrices and point clouds from files."""

from sparsetir.io._load import load_graph, load_matrix
from sparsetir.io._points import load_points
from sparsetir.io._voxels import voxelize

__all__ = ["load_graph", "load_matrix", "load_points", "voxelize"]
