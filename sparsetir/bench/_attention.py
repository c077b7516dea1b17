"""The attention benchmark, beside masked `scaled_dot_product_attention` and FlexAttention."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsetir.bench._case import Call, Case, Work
from sparsetir.bench._check import Reference
from sparsetir.bench._device import Device
from sparsetir.bench._exact import beside, dtype_of, library_of, widened, zeros
from sparsetir.bench._matrices import benchmark_matrices, used_columns, used_rows
from sparsetir.bench._setup import planned

_CHUNK_ROWS = 128


def cases(files: Sequence[str], feats: Sequence[int], device: Device) -> Iterator[Case]:
    tokens, heads, window = device.sized((40, 2, 4), (4096, 12, 256), (8192, 12, 256))
    loaded = benchmark_matrices(files, device) if files else []
    # Imported late so that a bad file is reported without waiting for TVM.
    from sparsetir.ops import SparseAttention
    from sparsetir.ops.masks import sliding_window

    for name, mask in loaded or [(f"window-{window}", sliding_window(tokens, window))]:
        queries, keys = mask.shape
        sizes = {"tokens": queries, "nnz": mask.nnz, "heads": heads}
        for feat in feats:
            operands = device.random(*((rows, heads, feat) for rows in (queries, keys, keys)))
            plan, setup = planned(partial(SparseAttention, mask, heads, feat), operands, device)
            vectors = (used_rows(mask) + 2 * used_columns(mask) + queries) * heads
            case = Case(
                labels={"mask": name, **sizes, "feat": feat},
                reference=reference(mask, *operands),
                ours=partial(plan, *operands),
                peers={},
                format=plan.format,
                work=Work(vectors * feat * device.itemsize, 4 * mask.nnz * heads * feat),
                setup=setup,
            )
            if device.torch is not None:
                # The peers get the layout that they prefer, at no charge.
                by_head = [x.transpose(0, 1).contiguous()[None] for x in operands]
                case.add_peer("masked-sdpa", partial(_masked, mask, by_head, device))
                case.add_peer(
                    "FlexAttention",
                    partial(_flex, mask, None if files else window, by_head, device),
                )
            yield case


def reference(mask: scipy.sparse.csr_array, q: Any, k: Any, v: Any) -> Reference:
    dtype, pattern, feat = dtype_of(q), _pattern(mask), q.shape[2]
    q, k, v = (widened(x).swapaxes(0, 1) for x in (q, k, v))
    values, magnitudes = zeros((2, *q.shape), q)
    for start in range(0, mask.shape[0], _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        seen = np.unique(pattern[rows].indices).astype(np.int64)
        cols = beside(seen, q)
        # Operands lie within [-1, 1], so no score overflows float64's exp.
        weights = library_of(q).exp(q[:, rows] @ k[:, cols].swapaxes(1, 2) / feat**0.5)
        weights *= beside(pattern[rows][:, seen].toarray(), q)
        weights /= weights.sum(2)[:, :, None].clip(min=float(np.finfo(np.float64).tiny))
        values[:, rows], magnitudes[:, rows] = weights @ v[:, cols], weights @ abs(v[:, cols])
    # A weight carries the rounding of its own dot product.
    terms = np.diff(mask.indptr)[:, None, None] + feat
    by_token = values.swapaxes(0, 1), magnitudes.swapaxes(0, 1)
    return Reference.of_sums(*by_token, terms, dtype, rounds_terms=True)


def _pattern(mask: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """A stored zero is an entry too."""
    return scipy.sparse.csr_array((np.ones(mask.nnz, bool), mask.indices, mask.indptr), mask.shape)


def _by_token(attend: Callable[..., Any], by_head: list[Any], **options: Any) -> Call:
    return lambda: attend(*by_head, **options)[0].transpose(0, 1)


def _masked(mask: scipy.sparse.csr_array, by_head: list[Any], device: Device) -> list[Call]:
    torch, allowed = device.torch, device.put(_pattern(mask).toarray())
    # torch would turn a boolean mask into this one on every call.
    additive = torch.where(allowed, 0.0, -torch.inf).to(by_head[0].dtype)
    return [
        _by_token(torch.nn.functional.scaled_dot_product_attention, by_head, attn_mask=additive)
    ]


def _flex(
    mask: scipy.sparse.csr_array, window: int | None, by_head: list[Any], device: Device
) -> list[Call]:
    """A window is given as a formula, which spares FlexAttention from reading a table."""
    torch, flex = device.torch, importlib.import_module("torch.nn.attention.flex_attention")
    table = device.put(_pattern(mask).toarray()) if window is None else None

    def is_allowed(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (query - key).abs() <= window if table is None else table[query, key]

    blocks = flex.create_block_mask(is_allowed, None, None, *mask.shape, device=by_head[0].device)
    torch.compiler.reset()  # Each case compiles anew, and torch limits how often that may happen.
    compiled = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
    return [_by_token(compiled, by_head, block_mask=blocks)]
