"""The format objects, apart from any kernel."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir import formats
from tests.formats.subjects import EXACT, FORMATS, csr, matrix, numbers

every_format = pytest.mark.parametrize("name", FORMATS)


def shuffled(A, rng):
    A, order = A.tocoo(), rng.permutation(A.nnz)
    return scipy.sparse.coo_array((A.data[order], (A.row[order], A.col[order])), A.shape)


@every_format
def test_each_layout_comes_back_and_takes_new_values(name, rng):
    A = matrix(rng, shape=(12, 9))
    for given in (A, shuffled(A, rng), A.copy().tocsc(), A.copy().tobsr((2, 3))):
        stored, before = FORMATS[name](given), given.toarray()
        assert (stored.shape, stored.nnz) == (given.shape, given.data.size)
        values = numbers(rng, given.data.size)
        given.data[...] = values.reshape(given.data.shape)
        assert_array_equal(stored.with_values(values).to_scipy().toarray(), given.toarray())
        assert_array_equal(stored.to_scipy().toarray(), before)
        assert not any(array.flags.writeable for array in stored.arrays.values())


@pytest.mark.parametrize("name", EXACT)
def test_repeats_and_order_are_kept(name, rng):
    A = matrix(rng)
    back = FORMATS[name](A).to_scipy()
    for array in ("indptr", "indices", "data"):
        assert_array_equal(getattr(back, array), getattr(A, array))


@every_format
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_entries(name, shape):
    stored = FORMATS[name](scipy.sparse.csr_array(shape, dtype="float32"))
    back = stored.with_values([]).to_scipy()
    assert (stored.slots, back.nnz, back.shape) == (0, 0, shape)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_matrices(rng):
    torch = pytest.importorskip("torch")
    A = matrix(rng, shape=(12, 9))
    dense, coo = torch.tensor(A.toarray()), shuffled(A, rng)
    repeated = torch.sparse_coo_tensor(np.array(coo.coords), coo.data, A.shape)
    given = [repeated, dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 3))]
    for tensor in (*given, dense.half().to_sparse_csr(), dense.bfloat16().to_sparse_csr()):
        for convert in FORMATS.values():
            assert_array_equal(convert(tensor).to_scipy().toarray(), A.toarray())
    doubled = formats.Hyb.from_matrix(repeated).with_values(torch.tensor(coo.data) * 2)
    assert_array_equal(doubled.to_scipy().toarray(), 2 * A.toarray())


@pytest.mark.parametrize("name", ["csf", "ell3d"])
def test_a_stack_of_matrices(name, rng):
    layers = [matrix(rng), csr([], [], [0] * 12, 7), shuffled(matrix(rng), rng)]
    stored = FORMATS[name](layers)
    assert stored.shape == (3, 11, 7)
    doubled = stored.with_values(2 * np.concatenate([layer.data for layer in layers]))
    for back, layer in zip(doubled.to_scipy(), layers, strict=True):
        assert_array_equal(back.toarray(), 2 * layer.toarray())
    with pytest.raises(st.InputError, match="matrices of one shape"):
        FORMATS[name]([layers[0], layers[0].T])


def test_blocks_default_to_the_matrixs_own(rng):
    A = matrix(rng, shape=(12, 9))
    assert formats.BSR.from_matrix(A.tobsr((2, 3))).block == (2, 3)
    assert formats.DBSR.from_matrix(A).block == (16, 16)


@pytest.mark.parametrize("name", ["ell", "hyb", "hyb-whole", "ell3d", "dbsr", "srbcrs"])
def test_hub_row(name, rng):
    count = 10**6
    A = csr(np.ones(count), rng.permutation(count), [0, 0, count], count)
    stored = FORMATS[name](A)
    values = [array for key, array in stored.arrays.items() if key.startswith("values")]
    assert sum(array.sum(dtype="float64") for array in values) == count
    assert stored.slots <= 5 * count


@pytest.mark.parametrize(
    "convert",
    [
        formats.ELL.from_matrix,
        lambda A: formats.Hyb.from_matrix(A, 2, [2**30]),
        lambda A: formats.BSR.from_matrix(A, 2**20),
        lambda A: formats.DBSR.from_matrix(A, (2**30, 1)),
        lambda A: formats.SRBCRS.from_matrix(A, 2**20, 2**20),
        lambda A: formats.ELL3D.from_matrix(A, [2**20], [2**20]),
    ],
)
def test_padding_is_refused_before_it_is_allocated(convert):
    count = 10**4
    A = csr(np.ones(count), range(count), [0] + [count] * count, count)
    tracemalloc.start()
    try:
        with pytest.raises(st.InputError, match="past the limit of 16,777,216"):
            convert(A)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_max_slots_sets_the_limit():
    A = csr([1, 1, 1], [0, 1, 2], [0, 3, 3], 3)
    assert formats.ELL.from_matrix(A, max_slots=6).slots == 6
    with pytest.raises(st.InputError, match="3 entries to 6 slots, past the limit of 5"):
        formats.ELL.from_matrix(A, max_slots=5)


@every_format
@pytest.mark.parametrize(
    ("array", "contents"),
    [("indptr", [0, 0, 0]), ("indptr", [0, 4, 3]), ("indices", [0, 2, 1]), ("indices", [0, -1, 1])],
)
def test_broken_structure(name, array, contents):
    A = csr([1, 1, 1], [0, 1, 1], [0, 2, 3], 2)
    getattr(A, array)[:] = contents
    with pytest.raises(st.InputError, match=f"the {array} of A"):
        FORMATS[name](A)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: formats.CSR.from_matrix(A.toarray()), "must be a SciPy sparse matrix"),
        (lambda A: formats.ELL.from_matrix(A, 3), "width is 3, but row 1 has 10 entries"),
        (lambda A: formats.BSR.from_matrix(A, (1, 2, 3)), "one size or two"),
        (lambda A: formats.BSR.from_matrix(A, 0), "height must be a positive integer"),
        (lambda A: formats.Hyb.from_matrix(A, 1.5), "column parts must be a positive integer"),
        (lambda A: formats.COO.from_matrix(A).with_values([1.0]), "values must have shape"),
    ],
)
def test_bad_arguments(call, message, rng):
    with pytest.raises(st.InputError, match=message):
        call(matrix(rng))


def test_tile_sizes_may_be_narrow_integers():
    A = scipy.sparse.eye_array(300, format="csr")
    tiles = formats.SRBCRS.from_matrix(A, np.uint8(8), np.uint8(8))
    assert_array_equal(tiles.to_scipy().toarray(), A.toarray())
