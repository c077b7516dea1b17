import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import sparsetir as st
from sparsetir.torch.nn import SparseLinear, _sparse_linear_operator
from tests.torch.checks import check_gradients, check_registration


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    for name in ("_RUN_ON_CPU", "_RUN_ON_GPU"):
        monkeypatch.setattr(_sparse_linear_operator, name, 4)


def random(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("batch", [(), (0,), (3,), (3, 5)])
def test_it_equals_the_masked_dense_layer(device, batch):
    dense = torch.nn.Linear(7, 5).to(device, torch.float64)
    mask = torch.rand(5, 7, device=device) < 0.4
    mask[2] = False
    layer, x = SparseLinear.from_dense(dense, mask=mask), random(*batch, 7, device=device)
    dense.weight.data *= mask
    assert torch.equal(layer.dense_weight(), dense.weight)
    ours, theirs = (
        [y := f(x.requires_grad_()), *torch.autograd.grad(y.sin().sum(), [x, *f.parameters()])]
        for f in (layer, dense)
    )
    theirs[2] = theirs[2][mask]
    torch.testing.assert_close(ours, theirs)


def test_pruning_keeps_the_largest_weights_or_those_that_are_not_zero():
    dense = torch.nn.Linear(3, 2, bias=False)
    dense.weight.data = torch.tensor([[1.0, -6, 0], [4, 2, -3]])
    pruned = SparseLinear.from_dense(dense, sparsity=0.5)
    assert pruned.dense_weight().tolist() == [[0, -6, 0], [4, 0, -3]] and pruned.bias is None
    assert SparseLinear.from_dense(dense).values.tolist() == [1, -6, 4, 2, -3]
    assert len(SparseLinear(10, 20, sparsity=0.9).values) == 20


def test_a_layer_with_no_weights_gives_its_bias(device):
    layer = SparseLinear(7, 5, sparsity=1).to(device, torch.float64)
    x = random(4, 7, device=device).requires_grad_()
    layer(x).sum().backward()
    assert torch.equal(layer(x), layer.bias.expand(4, 5)) and not x.grad.any()


def test_the_state_holds_the_structure(device):
    saved, x = SparseLinear(7, 5, sparsity=0.6).double(), random(4, 7)
    assert set(saved.state_dict()) == {"values", "bias", "indptr", "indices"}
    twins = [copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))]
    for sparsity in (None, 0.6, 0.2):
        twins.append(SparseLinear(7, 5, sparsity=sparsity).double())
        values = twins[-1].values
        twins[-1](x).sum().backward()
        twins[-1].load_state_dict(saved.state_dict())
        assert twins[-1].values is values
    for twin in twins:
        out = twin.to(device)(x.to(device))
        torch.testing.assert_close(out.cpu(), saved(x))
        out.sum().backward()


def test_torchs_checks_pass(device):
    layer = SparseLinear(7, 5, sparsity=0.6).to(device, torch.float64)

    def function(x, values):
        return torch.func.functional_call(layer, {"values": values}, x)

    check_gradients(function, random(7, 7, device=device), layer.values)
    check_registration(function, random(7, 7, device=device), layer.values)


def test_it_compiles_once_for_all_batches(device):
    torch.compiler.reset()
    layer, counter = SparseLinear(6, 5, sparsity=0.6), CompileCounterWithBackend("aot_eager")
    layer.to(device, torch.float64)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for samples in (3, 8, 11):
        x = random(samples, 6, device=device)
        ours, eager = (
            torch.autograd.grad(f(x).sin().sum(), layer.values) for f in (compiled, layer)
        )
        torch.testing.assert_close(ours, eager)
    assert counter.frame_count == 1


def test_autocast(device):
    layer, x = SparseLinear(7, 5, sparsity=0.6).to(device), torch.randn(4, 7, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    assert out.dtype == torch.bfloat16
    expected = x @ layer.dense_weight().T + layer.bias
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0.03)


def test_bad_input_is_named():
    layer = SparseLinear(7, 5, sparsity=0.5)
    cases = {
        r"x must have shape \[..., 7\]": lambda: layer(torch.ones(2, 5)),
        "x is torch.float64": lambda: layer(random(2, 7)),
        r"mask must have shape \[5, 7\]": lambda: SparseLinear(7, 5, mask=torch.ones(7, 5)),
        "not both": lambda: SparseLinear(7, 5, mask=torch.ones(5, 7), sparsity=0.5),
        "from 0 to 1": lambda: SparseLinear(7, 5, sparsity=50),
        "indices must lie in 0..1": lambda: SparseLinear(2, 5).load_state_dict(layer.state_dict()),
    }
    for cause, call in cases.items():
        with pytest.raises(st.InputError, match=cause):
            call()


def test_the_structure_is_made_on_the_default_device():
    mask = torch.eye(4)
    with torch.device("meta"):
        layer = SparseLinear(4, 4, mask=mask)
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
