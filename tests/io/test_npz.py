import io
import zipfile

import numpy as np
import pytest
import scipy.sparse

DENSE = np.array([[0, 2, 0, 3, 0, 0], [0, 0, 0, 0, 0, 0], [5, 0, 0, 0, 0, 7], [0, 1, 0, 0, 0, 0]])
CSR = {"format": "csr", "shape": [2, 3], "data": [5, 7], "indices": [2, 0], "indptr": [0, 2, 2]}


def archive(**changes):
    written = io.BytesIO()
    np.savez(written, **{k: v for k, v in (CSR | changes).items() if v is not None})
    return written.getvalue()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
@pytest.mark.parametrize("container", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_reads_what_scipy_writes(load, layout, dtype, container):
    source = container(DENSE.astype(dtype))
    written = io.BytesIO()
    scipy.sparse.save_npz(
        written, source.tobsr((2, 3)) if layout == "bsr" else source.asformat(layout)
    )
    matrix = load(written.getvalue(), "a.npz")
    assert isinstance(matrix, scipy.sparse.csr_array)
    assert (matrix.dtype, matrix.indices.dtype) == (dtype, np.int32)
    np.testing.assert_array_equal(matrix.toarray(), DENSE.astype(dtype))


@pytest.mark.parametrize("prefix", ["adj_", "adj_matrix."])
def test_adjacency_among_other_arrays(load, refusal, prefix):
    def benchmark(**changes):
        parts = {prefix + name: part for name, part in (CSR | changes).items() if name != "format"}
        written = io.BytesIO()
        np.savez(written, attr_data=[1], names=np.array([None]), **parts)
        return written.getvalue()

    assert load(benchmark(), "a.npz").toarray().tolist() == [[7, 0, 5], [0, 0, 0]]
    assert "outside [0, 3)" in refusal(benchmark(indices=[3, 0]), "a.npz")


def test_csr_keeps_its_order_and_repeats(load):
    matrix = load(archive(data=[5, 7, 9], indices=[2, 0, 2], indptr=[0, 3, 3]), "a.npz")
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([2, 0, 2], [5, 7, 9])


@pytest.mark.parametrize(
    "changes",
    [
        {"data": np.array([5, 7], ">f8"), "indices": np.array([2, 0], ">u8")},
        {"data": np.array([5, 7], np.float16)},
        {"format": "coo", "coords": [[0, 0], [2, 0]]},
        {"format": "dia", "offsets": [0, 2, 2**32], "data": [[7, 0, 0], [0, 0, 5], [1, 1, 1]]},
    ],
)
def test_unusual_archives(load, changes):
    assert load(archive(**changes), "a.npz").toarray().tolist() == [[7, 0, 5], [0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": None}, "not written by scipy.sparse.save_npz"),
        ({"format": "lil"}, "the format is 'lil'"),
        ({"indptr": None}, "'indptr' is missing"),
        ({"shape": [3]}, "1-dimensional"),
        ({"shape": [2, 10**12]}, "the limit is 500,000,000"),
        ({"data": [1j, 2]}, "complex"),
        ({"data": np.array([5, None])}, "allow_pickle=False"),
        ({"data": [5]}, "indices has 2 items, but data has 1"),
        ({"indices": [0.5, 1]}, "indices is float64; expected integers"),
        ({"indices": [3, 0]}, "indices[0] is 3, outside [0, 3)"),
        ({"indices": [0, -1]}, "indices[1] is -1"),
        ({"indptr": [0, 0, 0]}, "indptr ends at 0"),
        ({"indptr": [0, 2]}, "indptr has 2 items"),
        ({"indptr": np.array([0, 9, 2], np.uint32)}, "indptr falls"),
        ({"format": "csc", "indptr": [0, 1, 2, 2]}, "indices[0] is 2, outside [0, 2)"),
        ({"format": "bsr", "data": np.ones((2, 1, 2))}, "do not tile"),
        ({"format": "coo", "row": [0, 2], "col": [0, 0]}, "row[1] is 2"),
        ({"format": "coo", "row": [0, 0], "col": [0, 0], "data": np.int8([99, 99])}, "int8"),
        ({"format": "dia", "offsets": [0, 0], "data": np.ones((2, 3))}, "duplicate"),
    ],
)
def test_refusal_gives_the_cause(refusal, changes, cause):
    assert cause in refusal(archive(**changes), "a.npz")


@pytest.mark.parametrize(("items", "cause"), [(10**15, "does not fit"), (2, "cut short")])
def test_array_header_is_not_trusted(refusal, items, cause):
    written = io.BytesIO(archive(data=None))
    with zipfile.ZipFile(written, "a") as zipped, zipped.open("data.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (items,)}
        np.lib.format.write_array_header_1_0(member, header)
    assert cause in refusal(written.getvalue(), "a.npz")
