import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir.ops import masks


def check(mask, expected):
    assert isinstance(mask, scipy.sparse.csr_array) and mask.dtype == bool
    assert_array_equal(mask.toarray(), expected, strict=True)
    assert_array_equal(mask.indices, expected.nonzero()[1])


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3), (0, 2), (2, 0)])
def test_causal(queries, keys):
    check(masks.causal(queries), np.tri(queries, dtype=bool))
    check(masks.causal(queries, keys), np.tri(queries, keys, keys - queries, bool))
    check(masks.causal(queries, keys, offset=0), np.tri(queries, keys, 0, bool))


@pytest.mark.parametrize("tokens", [0, 1, 16, 23])
@pytest.mark.parametrize("size", [1, 4, 30])
def test_windows_and_blocks(tokens, size):
    i, j = np.indices((tokens, tokens))
    near, listed = abs(i - j) <= size, [tokens - 1, 0, 0] if tokens else []
    check(masks.sliding_window(tokens, size), near)
    check(masks.sliding_window(tokens, size, causal=True), near & (j <= i))
    check(masks.longformer(tokens, size, listed), near | np.isin(i, listed) | np.isin(j, listed))
    check(masks.butterfly(tokens, size), np.bitwise_count((i // size) ^ (j // size)) <= 1)


def test_a_graph_with_repeated_edges(rng):
    (src, dst), expected = rng.integers(0, 8, (2, 50)), np.zeros((9, 9), bool)
    expected[dst, src] = True
    check(masks.from_graph(src, dst, 9), expected)
    check(masks.from_graph(src, dst, 9, self_loops=True), expected | np.eye(9, dtype=bool))
    check(masks.from_graph([], [], 9), np.zeros((9, 9), bool))


def test_a_mask_too_large_to_be_dense():
    tokens = 300_000
    assert masks.longformer(tokens, 1, [0]).nnz == 5 * tokens - 6


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (masks.sliding_window, (4, -1), "window"),
        (masks.longformer, (4, 1, [4]), "global_tokens"),
        (masks.butterfly, (4, 0), "block"),
        (masks.from_graph, ([0], [-1], 3), "dst"),
        (masks.from_graph, ([0], [1, 2], 3), "edges"),
    ],
)
def test_bad_input_is_named(make, arguments, cause):
    with pytest.raises(st.InputError, match=cause):
        make(*arguments)
