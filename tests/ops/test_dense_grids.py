import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir.ops import from_dense, to_dense
from tests.ops.matrices import integers


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize("shape", [(9,), (4, 5), (3, 4, 2)])
def test_there_and_back(rng, kind, shape):
    x = integers(rng, 3, 2, *shape) * (rng.random((3, 1, *shape)) < 0.5)
    x[-1], x[0, 1].flat[0] = 0, np.nan
    coords, features = from_dense(kind(x))
    assert_array_equal(coords, np.argwhere((x != 0).any(1)))
    assert_array_equal(features, [x[b, :, *site] for b, *site in coords.tolist()])
    dense = to_dense(coords, features, shape, 3)
    assert type(coords) is type(features) is type(dense) is type(kind(x))
    assert_array_equal(np.asarray(dense), x, strict=True)
    assert_array_equal(to_dense(coords, features, shape), x[:2])
    coords, features = from_dense(kind(x), keep_zeros=True)
    assert len(coords) == x[:, 0].size
    assert_array_equal(to_dense(coords, features, shape), x)


def test_gradients_pass_through():
    x = torch.tensor([[[0.0, 2, 3]]], dtype=torch.bfloat16, requires_grad=True)
    to_dense(*from_dense(x), 3).sum().backward()
    assert x.grad.tolist() == [[[0, 1, 1]]]


def test_an_empty_grid():
    x = np.zeros((2, 3, 4))
    assert_array_equal(to_dense(*from_dense(x), 4, batch_size=2), x)


@pytest.mark.parametrize(
    ("coords", "cause"),
    [
        ([[0, 1], [0, 1]], "duplicate"),
        ([[0, 1], [0, -1]], "out of range"),
        ([[0, 1], [1, 1]], "batch_size"),
        ([[0, 1]], "features"),
    ],
)
def test_bad_sites_are_refused(coords, cause):
    with pytest.raises(st.InputError, match=cause):
        to_dense(coords, np.ones((2, 3)), 4, batch_size=1)
