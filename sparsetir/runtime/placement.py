"""Which device a call runs on, and where a bound kernel keeps its arrays."""

from sparsetir.errors import InputError
from sparsetir.runtime import arrays, cuda
from sparsetir.runtime.arguments import Arguments
from sparsetir.runtime.signature import Signature
from sparsetir.runtime.views import NumpyView, View


def device_of(signature: Signature, views: dict[str, View], kind: str) -> str:
    """The one device of that ``kind``, "cpu" or "cuda", that holds all the arrays."""
    first: str | None = None
    for name, view in views.items():
        label = signature.buffers[name].label
        if view.device.partition(":")[0] != kind:
            can_upload = view.device == "cpu" and not signature.buffers[name].written
            hint = "; move it there, or pass it to bind(), which uploads it" * can_upload
            raise InputError(f"{label} is on the device {view.device}, but expected {kind}{hint}")
        first = first or name
        if view.device != views[first].device:
            raise InputError(
                f"{label} is on the device {view.device}, but expected {views[first].device}, "
                f"where {signature.buffers[first].label} is"
            )
    if first is not None:
        return views[first].device
    return "cpu" if kind == "cpu" else cuda.current_device()


def uploaded(signature: Signature, views: dict[str, View], kind: str) -> set[str]:
    """Those of the bound ``views`` that a call has to bring to its GPU."""
    return {
        name
        for name, view in views.items()
        if kind == "cuda" and view.device == "cpu" and not signature.buffers[name].written
    }


def keep(signature: Signature, given: Arguments, kind: str) -> Arguments:
    """``given``, with private copies of the structure. Being on the host, they suit any GPU."""
    free = uploaded(signature, given.views, kind)
    if placed := {name: view for name, view in given.views.items() if name not in free}:
        device_of(signature, placed, kind)
    private, shared = dict(given.private), {}
    for name, view in given.shared.items():
        is_frozen = arrays.frozen_storage(view.array) is not None
        if not is_frozen and name not in signature.structure:
            shared[name] = view
            continue
        own = NumpyView(arrays.frozen(view.on_host().reshape(view.shape)))
        alignment = signature.buffers[name].alignment
        private[name] = own if own.is_ready(alignment) else own.copy(alignment)
    return Arguments(given.scalars, private, shared, given.extents)
