"""What only a GPU can show. The ``executor`` fixture runs the other kernels on it."""

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsetir as st
from tests.backend.test_large_buffers import FEAT, ROWS, copy_rows
from tests.kernels import CASES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_bound_matrix_on_another_stream(rng):
    a = (rng.integers(-3, 4, (300, 200)) * (rng.random((300, 200)) < 0.1)).astype("float32")
    x = rng.integers(-3, 4, (200, 70)).astype("float32")
    kernel = st.build(CASES["spmm_csr"].func, "cuda").bind(W=scipy.sparse.csr_array(a))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = torch.full((300, 70), torch.nan, device="cuda")
        kernel(X=torch.tensor(x, device="cuda"), Y=y)
        np.testing.assert_array_equal(y.cpu().numpy(), a @ x)


def test_rows_past_int32():
    if torch.cuda.mem_get_info()[0] < 2.1 * ROWS * FEAT:
        pytest.skip("needs 9 GiB of GPU memory")
    x, y = (torch.zeros((ROWS, FEAT), dtype=torch.int8, device="cuda") for _ in range(2))
    x[-1] = 7
    ids = torch.tensor([ROWS - 1], dtype=torch.int32, device="cuda")
    st.build(copy_rows(("n", "feat")), "cuda")(x=x, y=y, ids=ids, n=ROWS, feat=FEAT)
    assert y[-1].tolist() == [7] * FEAT
