import itertools
import tracemalloc

import numpy as np
import pytest
import torch

from sparsetir import InputError
from sparsetir.ir.program import decode
from sparsetir.ir.signature import signature_of
from sparsetir.runtime import Kernel, scans
from sparsetir.script import tir as T
from tests.runtime.fakes import Recorder, kernel_of, spmm_func


def csr_checker(idtype="int32", searched=(), distinct=(), wrap=np.asarray):
    program = decode(spmm_func(idtype)).update(searched=frozenset(searched))
    kernel = Kernel(signature_of(program, distinct=distinct), Recorder())

    def check(indptr, indices, cols):
        indptr, indices = (wrap(np.asarray(array, idtype)) for array in (indptr, indices))
        values = np.empty(len(indices), "f")
        x, y = np.empty((cols, 0), "f"), np.empty((len(indptr) - 1, 0), "f")
        kernel(values, x, y, indptr, indices)
        return kernel.executor.calls

    return check


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("indptr", "indices", "message"),
    [
        ([0, 0, 0], [0, 1, 0], r"indptr\) must end at .* nnz = 3, but ends at 0"),
        ([1, 1], [0], r"indptr\) must start at 0, but starts at 1"),
        ([0, 2, 1, 2], [0, 1], r"indptr\) must never fall, .* from 2 to 1 at position 2"),
        ([0, 2**31 - 1, -(2**31), -1, 1], [0], "must never fall"),
        ([0, 2], [0, 2], r"indices\) holds 2 at position 1, .* below cols = 2"),
        ([0, 2], [-1, 1], r"indices\) holds -1 at position 0"),
    ],
)
def test_broken_csr(indptr, indices, message, wrap):
    with pytest.raises(InputError, match=message):
        csr_checker(wrap=wrap)(indptr, indices, 2)


def test_order_matters_only_on_a_searched_axis():
    assert csr_checker()([0, 2], [2, 0], 3)
    assert csr_checker(searched=["Nbr"])([0, 2, 2, 4], [1, 2, 0, 0], 3)
    with pytest.raises(InputError, match=r"indices\) must be sorted .* row 2 has 0 after 2"):
        csr_checker(searched=["Nbr"])([0, 1, 1, 3], [1, 2, 0], 3)


def test_distinct_rows():
    assert csr_checker(distinct=["Nbr"])([0, 2, 4], [2, 0, 0, 2], 3)
    with pytest.raises(InputError, match=r"indices\) must be distinct .* row 1 repeats 2"):
        csr_checker(distinct=["Nbr"])([0, 1, 4], [1, 2, 0, 2], 3)


def test_narrow_index_types_take_larger_sizes():
    check = csr_checker("uint8", ["Nbr"], ["Nbr"])
    assert check([0, *[255] * 300], range(1, 256), 1000)


@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_scans_agree_with_plain_python_across_chunks(monkeypatch, chunk):
    monkeypatch.setattr(scans, "CHUNK", chunk)
    rng = np.random.default_rng(0)
    for _ in range(300):
        width = int(rng.integers(4))
        lengths = np.full(4, width) if width else rng.integers(0, 6, 4)
        rows = [rng.integers(0, rng.choice([8, 99]), length).tolist() for length in lengths]
        rows = [sorted(row) if rng.random() < 0.7 else row for row in rows]
        indices = np.int32(list(itertools.chain(*rows)))
        layout = scans.Rows(None if width else np.int32([0, *lengths.cumsum()]), width)

        unsorted = [k for k, row in enumerate(rows) if row != sorted(row)]
        at = scans.first_unsorted(indices, layout)
        assert ([] if at is None else [layout.holding(at)]) == unsorted[:1]
        repeating = [k for k, row in enumerate(rows) if len(set(row)) < len(row)]
        repeat = scans.first_repeat(indices, layout)
        assert ([] if repeat is None else [repeat[0]]) == repeating[:1]
        assert repeat is None or rows[repeat[0]].count(repeat[1]) > 1


@pytest.mark.parametrize("width", [4, 2**21])
@pytest.mark.parametrize("demand", ["searched", "distinct"])
def test_checks_need_little_memory(monkeypatch, width, demand):
    monkeypatch.setattr(scans, "CHUNK", 2**13)
    count, check = 2**21, csr_checker(**{demand: ["Nbr"]})
    row = np.arange(width, dtype="int32")[:: 1 if demand == "searched" else -1]
    indptr, indices = np.arange(0, count + 1, width, dtype="int32"), np.tile(row, count // width)
    tracemalloc.start()
    try:
        check(indptr, indices, width)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    values_bytes = 4 * count
    assert peak - values_bytes < indices.nbytes / 3


def test_ell_and_a_ragged_level_below_it():
    @T.prim_func
    def tree(indices: T.handle, indptr: T.handle, m: T.int32, width: T.int32, nnz: T.int32):
        I = T.dense_fixed(m)
        J = T.sparse_fixed(I, (5, width), indices)
        K = T.dense_variable(J, (2, nnz), indptr)
        T.assume_sorted(J)
        T.evaluate(0)

    kernel, indices = kernel_of(tree), np.int32([[3, 4], [0, 1]])
    kernel(indices, np.int32([0, 2, 2, 3, 4]), nnz=4)
    assert kernel.executor.calls[0][2:] == [2, 2, 4]
    with pytest.raises(InputError, match=r"row 2 a length of 3, .* axis K is 2"):
        kernel(indices, np.int32([0, 1, 1, 4, 4]), nnz=4)
    with pytest.raises(InputError, match=r"K_indptr .* \(3,\), but expected .* \(5,\)"):
        kernel(indices, np.int32([0, 2, 4]), nnz=4)
    with pytest.raises(InputError, match="row 0 has 0 after 3"):
        kernel(indices.T, np.int32([0, 2, 2, 3, 4]), nnz=4)


def test_ragged_matrices_must_divide_among_their_rows():
    @T.prim_func
    def batch(a: T.handle, rows: T.handle, entries: T.handle):
        B = T.dense_fixed(2)
        I = T.dense_variable(B, (2, 2), rows)
        IJ = T.dense_variable(B, (2, 6), entries)
        A = T.match_sparse_buffer(a, (B, I, IJ))
        T.evaluate(0)

    bound = kernel_of(batch).bind(np.zeros(6, "f"), np.int32([0, 2, 2]))
    bound(np.int32([0, 6, 6]))
    with pytest.raises(InputError, match=r"matrix 0 5 elements, .* its 2 rows"):
        bound(np.int32([0, 5, 6]))
    with pytest.raises(InputError, match=r"matrix 1 2 elements, .* its 0 rows"):
        bound(np.int32([0, 4, 6]))


def test_domains_of_inputs_are_checked_and_kept():
    @T.prim_func
    def gather(A: T.Buffer((2,), "int32"), B: T.Buffer((2,), "int32"), n: T.int32):
        T.assume_buffer_domain(A, [-1, n - 1])
        T.assume_buffer_domain(B, [-1, n - 1])
        B[0] = A[0]

    a, garbage = np.int32([-1, 3]), np.int32([99, 99])
    bound = kernel_of(gather).bind(a)
    a[:] = 50
    bound(garbage, 4)
    with pytest.raises(InputError, match=r"A holds 3 at position 1, .* at most n - 1 = 2"):
        bound(garbage, 3)
