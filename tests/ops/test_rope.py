import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir.ops import RoPE, rope
from sparsetir.runtime.arrays import numpy_dtype
from tests.ops.matrices import integers
from tests.ops.placement import fetch, put

INDPTR, POSITIONS = [0, 0, 5, 6, 6, 9], [0, 1, 2, 3, 4, 0, 0, 1, 2]
HEADS, DIM = 3, 96


def rotated(x, cos, sin, pairing):
    """A rotation is a product of complex numbers."""
    turns, width = torch.tensor(cos + 1j * sin)[POSITIONS, None], 2 * cos.shape[1]
    if pairing == "neox":
        pairs = torch.complex(*x[..., :width].chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag, x[..., width:]], -1)
    pairs = torch.complex(x[..., 0:width:2], x[..., 1:width:2]) * turns
    return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., width:]], -1)


@pytest.mark.parametrize(
    ("pairing", "rope_dim", "dtype", "target"),
    [
        ("neox", DIM, "float32", "cpu"),
        ("interleaved", 20, "bfloat16", "cpu"),
        ("neox", 2, "float64", "cpu"),
        ("neox", 20, "float16", "cuda-sim"),
        ("interleaved", DIM, "float32", "cuda-sim"),
        pytest.param(
            *("neox", 20, "float16", "cuda"),
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
)
def test_forward_and_backward(rng, pairing, rope_dim, dtype, target):
    (x, dy), tables = integers(rng, 2, 9, HEADS, DIM), integers(rng, 2, 7, rope_dim // 2)
    leaf = torch.tensor(x, requires_grad=True)
    y = rotated(leaf, *tables, pairing)
    y.backward(torch.tensor(dy))
    plan = RoPE(INDPTR, HEADS, DIM, rope_dim, pairing, dtype=dtype, target=target)
    for run, given, expected in ((plan, x, y.detach()), (plan.backward, dy, leaf.grad)):
        arrays = (given, *tables, np.full(x.shape, np.nan))
        *inputs, out = (put(array.astype(numpy_dtype(dtype)), target) for array in arrays)
        assert run(*inputs, out=out) is out
        assert_array_equal(fetch(out).astype("float32"), expected)


def test_one_call_with_tensors(rng):
    x, tables = torch.tensor(integers(rng, 9, HEADS, DIM)), integers(rng, 2, 5, DIM // 2)
    result = rope(torch.tensor(INDPTR), x, *torch.tensor(tables))
    assert torch.equal(result, rotated(x, *tables, "neox"))
    for indptr in ([0], [0, 0]):
        assert rope(indptr, x[:0], *torch.tensor(tables)).shape == (0, HEADS, DIM)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("cos", (4, DIM // 2), "cos has 4 positions, but the longest sequence has 5"),
        ("sin", (4, DIM // 2), "sin has 4 positions"),
        ("sin", (5, DIM), "sin must have shape"),
        ("dY", (HEADS, 9, DIM), "^dY "),
    ],
)
def test_a_wrong_argument_is_named(name, shape, cause):
    shapes = {"dY": (9, HEADS, DIM), "cos": (5, DIM // 2), "sin": (5, DIM // 2), name: shape}
    with pytest.raises(st.InputError, match=cause):
        RoPE(INDPTR, HEADS, DIM).backward(**{k: np.ones(s, "float32") for k, s in shapes.items()})


def test_what_cannot_be_planned():
    for indptr in ([], [1, 2], [0, 3, 2], [0, -1], [0.0, 1.0]):
        assert "indptr" in RoPE.is_applicable(indptr, 1, 4).reason
    for sizes in ((5, None), (4, 3), (4, 6)):
        assert "rope_dim" in RoPE.is_applicable(INDPTR, 1, *sizes).reason
    assert "pairing" in RoPE.is_applicable(INDPTR, 1, 4, pairing="gptj").reason
