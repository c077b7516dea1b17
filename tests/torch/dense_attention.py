"""Attention and RoPE in dense torch. Arrays are ``[tokens, heads, head_dim]``."""

import numpy as np
import scipy.sparse
import torch


def random_mask(rng, queries, keys, entries):
    """Unsorted and with repeats. The first query sees nothing, and the last key is never seen."""
    at = (rng.integers(1, queries, entries), rng.integers(0, keys - 1, entries))
    at = tuple(np.concatenate([ids, ids[:3]]) for ids in at)
    return scipy.sparse.coo_array((np.ones(at[0].size), at), shape=(queries, keys))


def attention(counts, q, k, v, scale=None):
    """An entry that is there twice weighs twice."""
    bias = torch.as_tensor(counts).to(q).log()
    heads_first = [x.transpose(0, 1) for x in (q, k, v)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, bias, scale=scale, enable_gqa=True
        )
    return out.transpose(0, 1)


def rotated(indptr, x, cos, sin, pairing):
    positions = np.concatenate([np.arange(length) for length in np.diff(indptr)])
    cos, sin, pairs = cos[positions, None], sin[positions, None], cos.shape[1]
    first = np.arange(pairs) * (1 if pairing == "neox" else 2)
    second = first + (pairs if pairing == "neox" else 1)
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y
