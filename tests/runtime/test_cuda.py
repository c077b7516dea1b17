import gc

import numpy as np
import pytest
import torch
import tvm_ffi

import sparsetir as st
from sparsetir import InputError, ToolchainError
from sparsetir._tvm import nodes
from sparsetir.backend.cuda import executors
from sparsetir.runtime import arrays
from tests.runtime.fake_gpus import FakeGpus
from tests.runtime.fakes import add_func, add_kernel, kernel_of, spmm_case, spmm_func, spmm_kernel

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def gpu_kernel(func, body=None, **options):
    kernel = kernel_of(func, body, **options)
    kernel.executor.device = "cuda"
    return kernel


def on_gpu(*values):
    return [torch.tensor(value, device="cuda") for value in values]


def test_a_host_array_in_a_call_is_refused():
    with pytest.raises(InputError, match=r"W .* device cpu, but expected cuda; .* bind"):
        gpu_kernel(spmm_func())(*spmm_case())


def test_a_host_output_cannot_be_bound():
    with pytest.raises(InputError, match=r"Y .* device cpu, but expected cuda$"):
        gpu_kernel(spmm_func()).bind(Y=spmm_case()[2])


def test_binding_needs_no_gpu_and_a_call_says_that_it_does(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bound = gpu_kernel(add_func()).bind(np.ones(2, "f"))
    with pytest.raises(ToolchainError, match="no GPU"):
        bound(FakeGpus().tensor(np.ones(2, "f"), 0))


@pytest.fixture
def gpus(monkeypatch):
    return FakeGpus().installed(monkeypatch)


def moved(kernel):
    kernel.executor.device = "cuda"
    return kernel


def test_bound_arrays_go_once_to_the_gpu_of_each_call(gpus):
    a, x, y = spmm_case()
    bound = moved(spmm_kernel()).bind(W=a)
    assert not gpus.uploads
    for index in (1, 2, 1, 2):
        out = gpus.tensor(y, index)
        bound(gpus.tensor(x, index), out)
        np.testing.assert_array_equal(out.numpy(), a @ x)
        there = {t.data_ptr() for t in gpus.uploads if t.device.index == index}
        assert {bound.executor.calls[-1][slot] for slot in (0, 3, 4)} == there
    assert len(gpus.uploads) == 6


def test_a_structure_from_one_gpu_serves_another(gpus):
    a, x, y = spmm_case()
    indptr, indices = gpus.tensor(a.indptr, 0), gpus.tensor(a.indices, 0)
    bound, out = moved(spmm_kernel()).bind(indptr=indptr, indices=indices), gpus.tensor(y, 1)
    bound(gpus.tensor(a.data, 1), gpus.tensor(x, 1), out)
    np.testing.assert_array_equal(out.numpy(), a @ x)
    assert [t.device.index for t in gpus.uploads] == [1, 1]


def test_a_call_on_another_kind_of_gpu_compiles_for_it(gpus, monkeypatch):
    kinds, ran = {"cuda:0": (8, 0), "cuda:1": (9, 0)}, []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda at="cuda:0": kinds[at])
    monkeypatch.setattr(executors, "compile_library", lambda source, arch: b"")
    monkeypatch.setattr(executors.GpuExecutor, "run", lambda self, args: ran.append(self.arch))
    kernel = st.build(add_func(), "cuda")
    for index in (1, 0, 1):
        kernel(*(gpus.tensor(np.ones(2, "f"), index) for _ in range(2)))
    assert ran == ["sm_90", "sm_80", "sm_90"]


def test_uploads_are_recorded_on_every_stream_that_reads_them(gpus):
    a, x, y = spmm_case()
    bound = moved(spmm_kernel()).bind(W=a)
    for gpus.stream in (0, 8, 8, 16):
        bound(gpus.tensor(x, 0), gpus.tensor(y, 0))
    assert [t.streams for t in gpus.uploads] == [{0, 8, 16}] * 3


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("step", [1, 2])
def test_edits_of_bound_host_values_reach_the_gpu(gpus, wrap, step):
    values, total = np.float32([1, 2]).repeat(step)[::step], gpus.tensor(np.zeros(2, "f"), 0)
    bound = moved(add_kernel()).bind(wrap(values))
    for factor in (1, 1, 10, 1):
        values *= factor
        bound(total)
    assert total.tolist() == [22, 44] and len(gpus.uploads) == 2


def test_a_plan_looks_for_no_edits_of_its_own_arrays():
    plan = st.ops.SDDMM(spmm_case()[0].tocsc(), 2)
    assert plan._to_given_order._bound.private and not plan._to_given_order._bound.shared


@needs_gpu
def test_edits_of_bound_values_count_on_a_real_gpu():
    a, x, y = spmm_case()
    bound, (dense, out) = st.build(spmm_func(), "cuda").bind(W=a), on_gpu(x, y)
    for _ in range(3):
        a.data *= 2
        bound(dense, out)
        np.testing.assert_array_equal(out.cpu(), a @ x)


@needs_gpu
def test_uploads_are_not_reused_while_another_stream_reads_them():
    a, x, y = spmm_case()
    bound, (dense, out) = st.build(spmm_func(), "cuda").bind(W=a), on_gpu(x, y)
    bound(dense, out)
    out.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        bound(dense, out)
    del bound
    gc.collect()
    # Enough to take every small block that is free.
    zeros = [torch.zeros(1, device="cuda") for _ in range(8192)]
    torch.cuda.synchronize()
    np.testing.assert_array_equal(out.cpu(), a @ x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_plan_runs_on_the_gpu_of_its_input():
    a, x, _ = spmm_case()
    plan = st.ops.SpMM(a, 2, target="cuda")
    for device in ("cuda:1", "cuda:0"):
        out = plan(torch.tensor(x, device=device))
        assert str(out.device) == device
        np.testing.assert_array_equal(out.cpu(), a @ x)


@needs_gpu
def test_a_frozen_structure_is_uploaded_once():
    a, x, y = spmm_case()
    kernel, indices = gpu_kernel(spmm_func()), arrays.frozen(a.indices)
    for _ in range(2):
        kernel.bind(w=a.data, indptr=a.indptr, indices=indices)(*on_gpu(x, y))
    (upload,) = arrays.frozen_storage(indices).uploads.values()
    assert upload.is_cuda and upload.tolist() == a.indices.tolist()
    assert [args[4] for args in kernel.executor.calls] == [upload.data_ptr()] * 2


@needs_gpu
def test_index_arrays_on_the_gpu_are_checked():
    a, x, y = spmm_case()
    with pytest.raises(InputError, match="holds 4"):
        gpu_kernel(spmm_func())(*on_gpu(a.data, x, y, a.indptr, a.indices + 1))


@needs_gpu
def test_a_call_runs_on_the_current_stream_with_its_workspace():
    streams, stream = [], torch.cuda.Stream()
    kernel = gpu_kernel(
        add_func(),
        lambda *args: streams.append(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda:0"))),
        workspaces=[nodes.new_buffer("scratch", [8], "float32")],
    )
    x, y = on_gpu(np.ones(2, "f"), np.ones(2, "f"))
    with torch.cuda.stream(stream):
        for _ in range(2):
            kernel(x, y)
    assert streams == [stream.cuda_stream] * 2
    assert all(args[3] and args[3] % 64 == 0 for args in kernel.executor.calls)
    assert arrays.empty((2,), "float16", x).device == x.device
