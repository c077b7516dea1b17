"""The TVMScript spellings of 2023, in today's terms."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from tvm.script import tirx as stock

from sparsetir.script import state

block = stock.sblock
block_attr = stock.sblock_attr


class _Buffer(type(stock.Buffer)):  # type: ignore[misc]
    """``T.Buffer(...)``, and ``T.Buffer[...]`` without a deprecation warning."""

    def __getitem__(self, keys: Any) -> Any:
        with_dtype = isinstance(keys, tuple) and len(keys) > 1 and isinstance(keys[1], str)
        return self(*keys) if with_dtype else self(keys)


Buffer = _Buffer()


def var(dtype: str, name: str = "") -> Any:
    """A symbolic size."""
    return stock.Var(name, dtype)


def func_attr(attrs: Mapping[str, Any]) -> None:
    """Sets attributes of the function. ``tir.noalias`` is today's ``tirx.noalias``."""
    stock.func_attr({"tirx.noalias" if k == "tir.noalias" else k: v for k, v in attrs.items()})


def alloc_buffer(*args: Any, **kwargs: Any) -> Any:
    """A temporary. At the head of a block or function it belongs to that block."""
    at_head = state.is_parsing() and state.current().scope.holds_allocations
    if at_head and "annotations" not in kwargs:
        return stock.sblock_alloc_buffer(*args, **kwargs)
    return stock.alloc_buffer(*args, **kwargs)


def forward(name: str) -> Any:
    """A name of stock TVMScript. Math functions still take the ``dtype=`` that they once needed."""
    value = getattr(stock, name)
    if not hasattr(value, "__tir_op_name__") and not _is_math(value):
        return value

    @functools.wraps(value)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _takes_dtype(value):
            kwargs.pop("dtype", None)
        return value(*args, **kwargs)

    return call


def _is_math(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__.endswith(".op")


def _takes_dtype(function: Any) -> bool:
    return "dtype" in inspect.signature(function).parameters
