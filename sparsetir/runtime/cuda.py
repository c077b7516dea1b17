"""The GPU's memory and streams, which are torch's."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from sparsetir.errors import ToolchainError

# DLPack's codes for device memory and for managed memory.
DLPACK_DEVICES = (2, 13)


def require_torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ToolchainError(
            "running on a GPU needs torch for its memory and streams. Run: pip install torch"
        ) from None
    if not torch.cuda.is_available():
        raise ToolchainError(
            "torch finds no GPU. The target 'cuda-sim' runs the same source on the CPU"
        )
    return torch


def current_device() -> str:
    return f"cuda:{require_torch().cuda.current_device()}"


def launch_scope(device: str) -> Any:
    """Makes a context in which ``device`` is current and tvm_ffi follows torch's stream on it."""
    import tvm_ffi

    torch, ffi_device = require_torch(), tvm_ffi.device(device)
    index = ffi_device.index

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        stream = torch.cuda.current_stream(index).cuda_stream
        with torch.cuda.device(index), tvm_ffi.use_raw_stream(ffi_device, stream):
            yield

    return scope
