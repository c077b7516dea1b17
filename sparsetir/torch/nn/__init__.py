"""Layers for graphs, point clouds, pruned weights and sparse attention."""

from sparsetir.torch.nn._attention import SparseMultiheadAttention

__all__ = ["SparseMultiheadAttention"]
