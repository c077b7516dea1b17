"""What all plans have in common."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tvm.tirx import PrimFunc

from sparsetir.backend import build, target_name
from sparsetir.errors import InputError
from sparsetir.ops._options import options_of
from sparsetir.runtime import Kernel, arrays
from sparsetir.runtime.views import view_of

# Takes the settings on which a kernel depends, and gives the scheduled function.
Recipe = Callable[..., PrimFunc]


@functools.lru_cache(maxsize=256)
def _scheduled(recipe: Recipe, settings: tuple[Any, ...]) -> PrimFunc:
    return recipe(*settings)


@functools.lru_cache(maxsize=256)
def _built(recipe: Recipe, settings: tuple[Any, ...], target: str, arch: str | None) -> Kernel:
    return build(_scheduled(recipe, settings), target, arch)


class Plan:
    """An operator for one structure. Its kernels serve every structure, and are built once."""

    def __init__(self, dtype: Any, target: str, deterministic: bool, arch: str | None) -> None:
        self._options = options_of(dtype, target, deterministic)
        self.dtype, self.target = self._options.dtype, target_name(target)
        self.deterministic, self._arch = self._options.deterministic, arch
        self._recipes: dict[str, tuple[Recipe, tuple[Any, ...]]] = {}

    @property
    def default_kernels(self) -> dict[str, PrimFunc]:
        """The scheduled functions that the plan builds, by their roles."""
        return {role: _scheduled(*made_by) for role, made_by in self._recipes.items()}

    def _define(self, role: str, recipe: Recipe, *settings: Any) -> None:
        self._recipes[role] = (recipe, settings)

    def _kernel(self, role: str, target: str | None = None) -> Kernel:
        where = (self.target, self._arch) if target is None else (target, None)
        return _built(*self._recipes[role], *where)

    def _empty(self, shape: tuple[int, ...], like: Any, label: str) -> Any:
        """A result of the kind, and on the device, of the argument ``like``."""
        if not hasattr(like, "__dlpack__"):
            view_of(like, label)
        return arrays.empty(shape, self.dtype, like)


def renamed(error: InputError, **names: str) -> InputError:
    """A kernel's complaint, with its buffers called as the plan's caller knows them."""

    def rename(label: re.Match[str]) -> str:
        return names.get(label[1], label[0])

    return InputError(re.sub(r"(\w+) \(parameter \w+\)", rename, str(error)))


def require_shape(array: Any, shape: tuple[int, ...], label: str) -> None:
    """A kernel would take the array flat too, and so misread one that is transposed."""
    if (actual := getattr(array, "shape", None)) is not None and tuple(actual) != shape:
        raise InputError(f"{label} must have shape {shape}, but has shape {tuple(actual)}")
