import numpy as np
import pytest
import torch
import tvm_ffi

from sparsetir import InputError, ToolchainError
from sparsetir._tvm import nodes
from sparsetir.runtime import arrays
from tests.runtime.fakes import add_func, kernel_of, spmm_case, spmm_func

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


def test_binding_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ToolchainError, match="no GPU"):
        gpu_kernel(spmm_func()).bind(W=spmm_case()[0])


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
