import numpy as np
import pytest
import scipy.sparse
import torch

from sparsetir import InputError
from sparsetir.script import tir as T
from tests.runtime.fakes import array_at, kernel_of, spmm_case, spmm_kernel

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")

FORMATS = {
    **{name: lambda a, name=name: a.asformat(name) for name in ("csr", "csc", "coo", "lil", "dok")},
    "csr_matrix": scipy.sparse.csr_matrix,
    "bsr": lambda a: a.tobsr((3, 2)),
    "torch csr": lambda a: torch.tensor(a.toarray()).to_sparse_csr().requires_grad_(),
    "torch csc": lambda a: torch.tensor(a.toarray()).to_sparse_csc(),
    "torch coo": lambda a: torch.tensor(a.toarray()).to_sparse_coo(),
    "torch bsr": lambda a: torch.tensor(a.toarray()).to_sparse_bsr((3, 2)),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("idtype", ["int32", "int64", "uint8"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_any_matrix_serves_a_csr_buffer(format, idtype, is_empty):
    a, x, y = spmm_case()
    a = scipy.sparse.csr_array(a.shape, dtype="f") if is_empty else a
    spmm_kernel(idtype).bind(W=FORMATS[format](a))(x, y)
    np.testing.assert_array_equal(y, a @ x)


def test_repeated_and_unordered_entries_all_count():
    values, where = np.float32([2, 7, 3]), np.array([[1, 0, 1], [1, 0, 1]])
    for matrix in (
        scipy.sparse.coo_array((values, where)),
        torch.sparse_coo_tensor(where, values, check_invariants=True),
    ):
        kernel, y = spmm_kernel(), np.zeros((2, 1), "f")
        kernel(matrix, np.ones((2, 1), "f"), y)
        assert y.tolist() == [[7], [5]] and kernel.executor.calls[0][-1] == 3


def test_wrong_matrices():
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    with pytest.raises(InputError, match=r"W .* float64, but expected float32"):
        kernel(a.astype("float64"), x, y)
    with pytest.raises(InputError, match=r"X .* \(3, 2\), .* cols = 4 from W"):
        kernel(a, x[:3], y)
    with pytest.raises(InputError, match=r"W .* \(3, 4\), .* rows = 2"):
        kernel(a, x, y, rows=2)
    with pytest.raises(InputError, match=r"X .* not stored as CSR or BSR"):
        kernel(a, a, y)
    with pytest.raises(InputError, match=r"W .* must be a matrix"):
        kernel(torch.ones(2).to_sparse(), x, y)
    with pytest.raises(InputError, match=r"indices.* differs"):
        kernel(a, x, y, indices=a.indices[::-1])


def test_a_broken_matrix_is_refused_before_it_is_converted():
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    csc, coo = a.tocsc(), a.tocoo(copy=True)
    csc.indptr[1], coo.row[0] = 10**9, 3
    a.indices = a.indices.astype("int64") + 2**32
    for matrix, message in (csc, "never fall"), (coo, "entry in row 3"), (a, "does not fit"):
        with pytest.raises(InputError, match=message):
            kernel(matrix, x, y)


@T.prim_func
def copy_blocks(
    a: T.handle,
    b: T.handle,
    indptr: T.handle,
    indices: T.handle,
    m: T.int32,
    n: T.int32,
    nnz: T.int32,
    height: T.int32,
):
    I = T.dense_fixed(m)
    J = T.sparse_variable(I, (n, nnz), (indptr, indices))
    BI = T.dense_fixed(height)
    BJ = T.dense_fixed(2)
    A = T.match_sparse_buffer(a, (I, J, BI, BJ))
    B = T.match_sparse_buffer(b, (I, J, BI, BJ))
    with T.sp_iter([I, J, BI, BJ], "SSSS", "copy") as [i, j, bi, bj]:
        B[i, j, bi, bj] = A[i, j, bi, bj]


@pytest.mark.parametrize("format", ["bsr", "torch bsr"])
def test_bsr_in_and_out(format):
    def body(a, b, indptr, indices, m, n, nnz, height):
        array_at(b, nnz * height * 2, "float32")[:] = array_at(a, nnz * height * 2, "float32")

    kernel, a = kernel_of(copy_blocks, body), spmm_case()[0]
    out = FORMATS["bsr"](a * 9)
    kernel(A=FORMATS[format](a), B=out)
    assert kernel.executor.calls[0][4:] == [1, 2, 2, 3]
    np.testing.assert_array_equal(out.toarray(), a.toarray())


def test_bsr_needs_the_right_blocks():
    kernel, a = kernel_of(copy_blocks), spmm_case()[0]
    with pytest.raises(InputError, match="takes a BSR matrix, but got CSR"):
        kernel.bind(A=a)
    with pytest.raises(InputError, match=r"\(1, 3, 4\), but expected \(nnz, height, 2\)"):
        kernel.bind(A=a.tobsr((3, 4)))


def test_a_conversion_that_would_reorder_other_entries_is_refused():
    @T.prim_func
    def copy(a: T.handle, b: T.handle, indptr: T.handle, indices: T.handle):
        I = T.dense_fixed(3)
        J = T.sparse_variable(I, (4, 5), (indptr, indices))
        A = T.match_sparse_buffer(a, (I, J))
        B = T.match_sparse_buffer(b, (I, J))
        with T.sp_iter([I, J], "SS", "copy") as [i, j]:
            B[i, j] = A[i, j]

    kernel, a = kernel_of(copy), spmm_case()[0]
    in_row_order = a.tocoo(copy=True)
    kernel(A=a, B=in_row_order)
    assert kernel.executor.calls[0][1] == in_row_order.data.ctypes.data
    with pytest.raises(InputError, match=r"A .* must be a CSR matrix, because B .* but is CSC"):
        kernel(A=a.tocsc(), B=np.zeros(5, "f"))
    with pytest.raises(InputError, match=r"B .* must be a CSR matrix"):
        kernel(A=a, B=a.tocsc())
