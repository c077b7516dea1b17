import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)])
def target(request):
    return request.param
