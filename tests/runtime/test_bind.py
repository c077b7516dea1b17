import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sparsetir import InputError, SparseTIRError
from sparsetir._tvm import nodes
from sparsetir.runtime import Kernel, scans
from sparsetir.runtime.arrays import frozen
from sparsetir.script import tir as T
from tests.runtime.fakes import add_func, add_kernel, kernel_of, spmm_case, spmm_kernel


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), original(*args))[1])
    return calls


def test_binding_can_be_chained_and_positions_count_what_remains():
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    by_structure = kernel.bind(indptr=a.indptr).bind(indices=a.indices)
    for call in (
        lambda: kernel.bind(W=a)(x, y, 2),
        lambda: kernel.bind(a).bind(x)(y),
        lambda: by_structure(a.data, x, y),
        lambda: by_structure(W=a, X=x, Y=y),
        lambda: kernel.bind(Y=y, feat=2)(a, x),
        kernel.bind(a, x, y),
    ):
        y[:] = -7
        call()
        np.testing.assert_array_equal(y, a @ x)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("step", [1, 2])
def test_indices_are_copied_and_values_are_referred_to(wrap, step):
    a, x, y = spmm_case()
    values, indices = a.data.repeat(step)[::step], a.indices.copy()
    bound = spmm_kernel().bind(w=wrap(values), indptr=wrap(a.indptr), indices=wrap(indices))
    bound(x, y)
    indices[:] = 10**9
    values *= 2
    bound(x, y)
    np.testing.assert_array_equal(y, 2 * a @ x)


def test_a_bound_tensor_is_followed_to_its_new_memory():
    x, y = torch.nn.Parameter(torch.ones(2)), np.zeros(2, "f")
    bound = add_kernel().bind(x)
    bound(y)
    x.data = torch.full((2,), 5.0)
    bound(y)
    assert y.tolist() == [6, 6]
    x.data = torch.ones(1)
    with pytest.raises(InputError, match="has shape"):
        bound(y)


def test_the_structure_is_checked_once_and_each_layout_resolved_once(monkeypatch):
    scanned = count_calls(monkeypatch, scans, "first_outside")
    resolved = count_calls(monkeypatch, Kernel, "_check_and_run")
    bound = spmm_kernel().bind(W=spmm_case()[0])
    for feat in (1, 2, 3) * 3:
        a, x, y = spmm_case(feat)
        bound(X=x, Y=y)
        np.testing.assert_array_equal(y, a @ x)
        out = torch.empty(3, feat)
        bound(X=torch.tensor(x), Y=out)
        np.testing.assert_array_equal(out, y)
    assert (len(scanned), len(resolved)) == (1, 6)


def test_a_size_that_only_the_call_gives_is_checked_against_the_structure():
    a, x, y = spmm_case()
    bound = spmm_kernel().bind(indptr=a.indptr, indices=a.indices)
    bound(a.data, x, y)
    with pytest.raises(InputError, match=r"indices.* holds 3 .* cols = 3"):
        bound(a.data, x[:3], y)


def test_an_unbound_index_array_is_checked_on_every_call():
    a, x, y = spmm_case()
    bound = spmm_kernel().bind(indptr=a.indptr)
    bound(a.data, x, y, a.indices)
    a.indices[0] = 4
    with pytest.raises(InputError, match="holds 4"):
        bound(a.data, x, y, a.indices)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_repeated_call_still_refuses_wrong_arguments(wrap):
    a, x, y = spmm_case()
    bound = spmm_kernel().bind(W=a)
    bound(X=wrap(x), Y=y, feat=2)
    for wrong in (x.view("int32"), x.reshape(2, 4), x[:3]):
        with pytest.raises(InputError, match="X"):
            bound(X=wrap(wrong), Y=y, feat=2)
    for wrong in (torch.tensor(x).to_sparse(), torch.zeros(4, 2, device="meta"), None):
        with pytest.raises(InputError, match="X"):
            bound(X=wrong, Y=y, feat=2)
    for feat in (3, 2.0):
        with pytest.raises(InputError, match="feat"):
            bound(X=wrap(x), Y=y, feat=feat)
    assert len(bound.executor.calls) == 1


def test_scalars_that_are_not_sizes_may_vary_without_a_new_check(monkeypatch):
    @T.prim_func
    def fill(Y: T.Buffer((1,), "float32"), scale: T.float32, step: T.int32):
        Y[0] = scale * T.cast(step, "float32")

    resolved = count_calls(monkeypatch, Kernel, "_check_and_run")
    kernel, y = kernel_of(fill), np.zeros(1, "f")
    for step in range(3):
        kernel(y, step / 2, step)
    assert [args[1:] for args in kernel.executor.calls] == [[0, 0], [0.5, 1], [1, 2]]
    assert len(resolved) == 1


def test_bind_refuses_what_it_can_already_see():
    kernel, (a, x, y) = spmm_kernel(), spmm_case()
    with pytest.raises(InputError, match="must start at 0"):
        kernel.bind(indptr=a.indptr + 1, indices=a.indices)
    with pytest.raises(InputError, match="already bound"):
        kernel.bind(X=x).bind(X=x)
    with pytest.raises(InputError, match="feat is 3, but is already given as 2"):
        kernel.bind(feat=2)(a, x, y, feat=3)


def test_an_output_must_not_overlap_a_bound_array():
    x = np.ones(3, "f")
    bound = add_kernel().bind(x[:])
    bound(np.ones(6, "f")[:3])
    with pytest.raises(InputError, match="shares memory"):
        bound(x[:])


def test_a_bound_kernel_is_not_copied_with_the_addresses_of_the_original():
    with pytest.raises(SparseTIRError, match="cannot be copied"):
        copy.deepcopy(spmm_kernel().bind(W=spmm_case()[0]))


def test_kernels_share_a_frozen_structure():
    a, x, y = spmm_case()
    indices = frozen(a.indices)
    assert frozen(indices) is indices and not np.shares_memory(indices, a.indices)
    with pytest.raises(ValueError, match="WRITEABLE"):
        indices.flags.writeable = True
    # Anyone can still write what is merely a read-only view.
    indptr = a.indptr.view()
    indptr.flags.writeable = False
    bound = spmm_kernel().bind(indptr=indptr, indices=indices)
    bound(a.data, x, y)
    assert bound.executor.calls[0][4] == indices.ctypes.data
    assert bound.executor.calls[0][3] != indptr.ctypes.data


def test_an_empty_structure_of_tensors_can_be_bound():
    bound = spmm_kernel().bind(indptr=torch.zeros(3).int(), indices=torch.zeros(0).int())
    y = torch.ones(2, 1)
    for _ in range(2):
        bound(torch.zeros(0), torch.zeros(0, 1), y)
    assert y.tolist() == [[0], [0]]


def test_concurrent_calls_have_their_own_arguments_and_workspaces():
    together = threading.Barrier(4, timeout=60)
    scratch = nodes.new_buffer("scratch", [100], "float32")
    kernel = kernel_of(add_func(), lambda *args: together.wait(), workspaces=[scratch])
    bound, outputs = kernel.bind(np.ones(2, "f")), [np.ones(2, "f") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            list(pool.map(bound, outputs))
            calls = kernel.executor.calls[-4:]
            assert {args[1] for args in calls} == {y.ctypes.data for y in outputs}
            assert len({args[3] for args in calls}) == 4
