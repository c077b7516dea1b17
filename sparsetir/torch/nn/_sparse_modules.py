"""Modules that pass a SparseConvTensor along."""

from typing import Any

from torch import Tensor, nn

from sparsetir.errors import InputError
from sparsetir.torch.nn._sparse_tensor import SparseConvTensor


class SparseModule(nn.Module):
    """A module to which ``SparseSequential`` gives the whole tensor, and not just its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(nn.Sequential, SparseModule):
    """Modules in order, by position, by keyword or in an ``OrderedDict``.

    One that is not a ``SparseModule``, such as ``BatchNorm1d``, is applied to the features.
    """

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules)
        for name, module in named.items():
            self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise InputError(f"there is already a module named {name!r}")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


class ToDense(SparseModule):
    """Gives ``[batch, channels, *grid]``."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return require_sparse(input, self).dense()


def require_sparse(value: Any, layer: nn.Module, rank: int | None = None) -> SparseConvTensor:
    name = type(layer).__name__
    if not isinstance(value, SparseConvTensor):
        raise InputError(f"{name} takes a SparseConvTensor, not {type(value).__name__}")
    value._check_arrays()
    if rank is not None and value.indices.shape[1] != 1 + rank:
        raise InputError(
            f"{name} takes indices with {1 + rank} columns, not {value.indices.shape[1]}"
        )
    return value
