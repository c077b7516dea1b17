"""Offsets past 2**31. The arrays are mapped lazily, so only the pages in use cost memory."""

import mmap
import re

import numpy as np
import pytest

import sparsetir as st
from tests.kernels import CASES
from tests.kernels.snippets import floats, function, ints

ROWS, FEAT = 2**22 + 3, 1024
# Lets a mapping exceed the machine's memory. Python names it only from 3.13.
MAP_NORESERVE = 0x4000


def lazy_zeros(*shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, size, flags=flags), dtype).reshape(shape)


def copy_rows(rows):
    return function(
        "x, y, ids, n: T.int32, count: T.int32, feat: T.int32",
        f"""
        O = T.dense_fixed(1)
        Id = T.sparse_fixed(O, ({rows[0]}, count), ids)
        Row = T.dense_fixed({rows[0]})
        F = T.dense_fixed({rows[1]})
        X = T.match_sparse_buffer(x, (Row, F), "int8")
        Y = T.match_sparse_buffer(y, (Row, F), "int8")
        with T.sp_iter([O, Id, F], "SSS", "copy") as [o, i, f]:
            Y[i, f] = X[i, f]
        """,
    )


@pytest.mark.parametrize("sizes", [("n", "feat"), (ROWS, FEAT)], ids=["symbolic", "constant"])
def test_rows_past_int32_are_read_and_written(sizes):
    x, y = (lazy_zeros(ROWS, FEAT, dtype="int8") for _ in range(2))
    ids = ints(5, 2**21, 2**21 + 7, ROWS - 1)
    x[ids] = np.arange(1, 5)[:, None] + np.arange(FEAT) % 100
    st.build(copy_rows(sizes))(x=x, y=y, ids=ids, n=ROWS, feat=FEAT)
    np.testing.assert_array_equal(y[ids], x[ids])
    # An offset cut to 32 bits would put the last row here.
    assert not y[2].any()


def test_spmm_gathers_past_int32():
    cols = 2**21 + 2
    x = lazy_zeros(cols, FEAT, dtype="float32")
    x[1], x[-1], y = 1, np.arange(FEAT), np.ones((1, FEAT), "float32")
    kernel = st.build(CASES["spmm_csr"].func)
    kernel(w=floats(2, 3), x=x, y=y, indptr=ints(0, 2), indices=ints(1, cols - 1))
    np.testing.assert_array_equal(y[0], 2 + 3 * np.arange(FEAT))


@pytest.mark.parametrize("sizes", [("n", "feat"), (ROWS, FEAT)], ids=["symbolic", "constant"])
def test_cuda_offsets_are_64_bits_wide(sizes):
    source = st.build(copy_rows(sizes), "cuda-sim").source
    offsets = re.findall(r"\bv_[XY]\w*\[(.*?)\](?: =|;)", source)
    assert len(offsets) >= 2
    for offset in offsets:
        # The row id is widened before it is multiplied.
        assert re.search(r"\(int64_t\)\(*v_Id_indices", offset), offset
