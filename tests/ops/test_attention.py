import numpy as np
import pytest
import scipy.sparse
import torch

import sparsetir as st
from sparsetir import ops
from sparsetir.script import tir as T
from tests.ops.placement import assert_close, run, sixteenths


def dense(counts, q, k, v, scale):
    """An entry that is there twice weighs twice."""
    heads_first = [torch.tensor(x).transpose(0, 1) for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, torch.tensor(counts, dtype=torch.float64).log(), scale=scale, enable_gqa=True
    )
    return out.transpose(0, 1).numpy()


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("csr", "float32"),
        ("csr", "float64"),
        ("csr", "bfloat16"),
        ("bsr", "float16"),
        ("bsr", "float32"),
    ],
)
def test_matches_dense_torch(rng, target, format, dtype):
    for queries, keys, entries, scale in [(3, 2, 0, None), (37, 70, 250, None), (33, 5, 40, 500.0)]:
        at = (rng.integers(1, queries, entries), rng.integers(0, keys, entries))
        mask = scipy.sparse.coo_array((np.ones(entries), at), shape=(queries, keys))
        plan = ops.SparseAttention(mask, 4, 22, 2, scale, format, dtype=dtype, target=target)
        q, k, v = (sixteenths(rng, *s, 22) for s in [(queries, 4), (keys, 2), (keys, 2)])
        result = run(plan, q, k, v)
        assert not result[0].any(), "a fully masked row gives 0"
        assert_close(result, dense(mask.toarray(), q, k, v, scale), dtype)


def test_auto_takes_blocks_for_a_window_and_entries_for_a_graph(rng):
    graph = scipy.sparse.random(128, 128, 0.05, random_state=0)
    q, k, v = (sixteenths(rng, 128, heads, 22).astype("float32") for heads in (4, 2, 2))
    for mask, format in [(ops.masks.sliding_window(128, 20), "bsr"), (graph, "csr")]:
        assert ops.SparseAttention(mask, 4, 22, 2).format == format
        expected = dense(mask.toarray() != 0, *(x.astype("float64") for x in (q, k, v)), None)
        assert_close(ops.sparse_attention(mask, q, k, v), expected, "float32")


def test_no_scores_are_stored():
    for format in ("csr", "bsr"):
        assert (
            ops.SparseAttention(ops.masks.causal(64), 4, 22, 2, format=format).workspace_size == 0
        )


def test_errors():
    verdict = ops.SparseAttention.is_applicable(
        scipy.sparse.eye(2), 4, 22, format="bsr", dtype="float64", target="cuda-sim"
    )
    assert not verdict and "blocks need float32" in verdict.reason
    with pytest.raises(st.InputError, match="does not divide heads"):
        ops.SparseAttention(scipy.sparse.eye(2), 4, 22, 3)
    q = np.zeros((2, 4, 22), "float32")
    with pytest.raises(st.InputError, match=r"^K "):
        ops.SparseAttention(scipy.sparse.eye(2), 4, 22, 2, format="csr")(q, q, q)


def test_the_vector_exponential_is_accurate_everywhere():
    @T.prim_func
    def exponential(x: T.handle, y: T.handle, n: T.int32):
        I = T.dense_fixed(n)
        X = T.match_sparse_buffer(x, (I,))
        Y = T.match_sparse_buffer(y, (I,))
        with T.sp_iter([I], "S", "exp") as [i]:
            Y[i] = T.exp(X[i])

    x = np.linspace(-87.3, 88.72, 2**16, dtype="float32")
    x[:7] = [np.nan, np.inf, -np.inf, 88.73, 1e30, -200, 0]
    y = np.empty_like(x)
    st.build(exponential)(x, y)
    np.testing.assert_array_equal(y[:7], [np.nan, np.inf, 0, np.inf, np.inf, 0, 1])
    np.testing.assert_array_max_ulp(y[7:], np.exp(x[7:].astype("float64")).astype("float32"), 2)
