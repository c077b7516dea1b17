"""Users' kernels under autograd."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsetir as st
from sparsetir.script import from_source
from sparsetir.torch import differentiable
from tests.kernels import CASES
from tests.ops.matrices import csr
from tests.torch.checks import check_registration

DENSE = np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 4], [5, 0, 0]])


def in_float64(name):
    return from_source(CASES[name].func.script().replace("float32", "float64"))


@pytest.fixture(scope="module")
def spmm():
    return differentiable(in_float64("spmm_csr"), outputs=["Y"])


def operand(device="cpu"):
    return torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True)


def assert_is_product(y, x, dense=DENSE):
    expected = torch.tensor(dense, device=x.device) @ x
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (y, expected)))


# grad refuses the copy to BSR, in which a repeated column would overwrite.
@pytest.mark.parametrize("name", [name for name in CASES if name != "csr_to_bsr"])
def test_gradcheck(name, rng, device):
    arguments, expected = CASES[name].make(rng)
    f = differentiable(in_float64(name), outputs=list(expected))
    given = {key: value for key, value in arguments.items() if key not in expected}
    floats = [key for key, x in given.items() if getattr(x, "dtype", None) == np.float32]
    f = f.bind(**{key: x for key, x in given.items() if key not in floats})

    def finite(*inputs):
        results = f(**dict(zip(floats, inputs, strict=True)))
        results = results if isinstance(results, tuple) else (results,)
        return tuple(y.where(y.isfinite(), 0) for y in results)

    nudged = (given[key] + 0.01 * rng.standard_normal(given[key].shape) for key in floats)
    inputs = [torch.tensor(x, device=device, requires_grad=True) for x in nudged]
    assert torch.autograd.gradcheck(finite, inputs, fast_mode=True, nondet_tol=1e-10)


def test_each_way_to_pass_a_matrix(spmm, device):
    matrix, x = csr(DENSE).astype("float64"), operand(device)
    arrays = {"w": matrix.data, "indptr": matrix.indptr, "indices": matrix.indices}
    tensors = {key: torch.tensor(array, device=device) for key, array in arrays.items()}
    assert_is_product(spmm(W=matrix, X=x), x)
    assert_is_product(spmm(**arrays, x=x), x)
    assert_is_product(spmm(**tensors, x=x), x)
    check_registration(lambda w, x: spmm(**(tensors | {"w": w}), x=x), tensors["w"], x)

    bound = spmm.bind(W=matrix)
    matrix.indices[:] = 99
    for f in (bound, copy.deepcopy(bound), pickle.loads(pickle.dumps(bound))):
        assert_is_product(f(X=x), x)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_torch_matrix_gets_its_gradient(spmm):
    matrix, x = torch.tensor(DENSE).to_sparse_csr().requires_grad_(), operand()
    spmm(W=matrix, X=x).sum().backward()
    assert_close(matrix.grad.values(), x.sum(1)[matrix.col_indices()])


def test_fullgraph_with_sizes_that_change(spmm, device):
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(w, indptr, indices, x):
        return spmm(w=w, indptr=indptr, indices=indices, x=x) + 0

    for k, dense in enumerate([np.vstack([DENSE] * 2), np.vstack([DENSE] * 3)]):
        matrix, x = csr(dense).astype("float64"), operand(device)
        arrays = [
            torch.tensor(a, device=device) for a in (matrix.data, matrix.indptr, matrix.indices)
        ]
        with torch.compiler.set_stance("fail_on_recompile" if k else "default"):
            assert_is_product(compiled(*arrays, x), x, dense)
    bound = spmm.bind(W=matrix)
    assert_is_product(
        torch.compile(lambda x: bound(X=x), backend="aot_eager", fullgraph=True)(x), x, dense
    )


def test_scheduled_kernels_replace_the_derived_ones():
    func = in_float64("spmm_csr")
    sch = st.Schedule(st.lower_sparse_iter(st.grad(func, ["X"], ["Y"])))
    f, x = differentiable(func, ["Y"], wrt=["X"], kernels={"backward": sch.mod}), operand()
    matrix = csr(DENSE).astype("float64")
    assert_is_product(f(W=matrix, X=x), x)
    values = torch.tensor(matrix.data, requires_grad=True)
    with pytest.raises(st.InputError, match="W requires a gradient, but is not in wrt"):
        f(w=values, indptr=matrix.indptr, indices=matrix.indices, x=x).sum().backward()
    with pytest.raises(st.InputError, match=r"kernels\['backward'\] must take the buffers"):
        differentiable(func, ["Y"], wrt=["W"], kernels={"backward": sch.mod})


def test_mistakes(spmm):
    matrix, x = csr(DENSE).astype("float64"), operand()
    for call, cause in [
        (lambda: spmm(x), "by name"),
        (
            lambda: spmm(W=matrix, X=x, Y=x),
            "'Y' is unknown, given twice, bound already or an output",
        ),
        (lambda: spmm(W=matrix, X=x[:2]), r"X \(parameter x\) has shape \(2, 2\)"),
        (lambda: spmm.bind(X=x), "requires a gradient"),
        (lambda: spmm.bind(W=matrix).bind(W=matrix), "already bound"),
        (lambda: spmm(X=x), "is missing"),
    ]:
        with pytest.raises(st.InputError, match=cause):
            call()
    with pytest.raises(st.ProgramError, match=r"outputs must name.* writes \(Y\)"):
        differentiable(in_float64("spmm_csr"), outputs=["X"])
