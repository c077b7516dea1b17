"""Arrays of other libraries, as NumPy arrays or torch tensors over the same memory."""

from typing import Any

import numpy as np

from sparsetir.runtime import arrays, cuda


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def raw_view(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, owner: object
) -> np.ndarray:
    """Untyped elements at ``address``, which ``owner`` keeps alive. Strides are in bytes."""
    interface = {"data": (address, False), "shape": shape, "strides": strides}
    return np.asarray(_Memory({**interface, "typestr": f"|V{itemsize}", "version": 3}, owner))


def view_of(array: Any) -> Any:
    if array.__dlpack_device__()[0] in cuda.DLPACK_DEVICES:
        return cuda.require_torch().from_dlpack(array)
    try:
        view = np.from_dlpack(array)
    except (RuntimeError, BufferError):
        # NumPy imports no bfloat16.
        return _through_ffi(array)
    if view.flags.writeable:
        return view
    # NumPy also calls read-only whatever comes by the protocol before 1.0, which has no such flag.
    # An array that really is read-only refuses to leave by that protocol.
    try:
        return _through_ffi(array)
    except BufferError:
        return view


def _through_ffi(array: Any) -> np.ndarray:
    import tvm_ffi

    tensor = tvm_ffi.from_dlpack(array.__dlpack__())
    if tensor.device.type != "cpu":
        raise BufferError(f"it is on the device {tensor.device}")
    dtype, shape = arrays.numpy_dtype(str(tensor.dtype)), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
    return raw_view(tensor.data_ptr(), shape, strides, dtype.itemsize, tensor).view(dtype)
