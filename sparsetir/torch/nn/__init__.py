"""Layers for graphs, point clouds, pruned weights and sparse attention."""

__all__: list[str] = []
