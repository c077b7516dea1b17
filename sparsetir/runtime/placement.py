"""Which device a call runs on, and where a bound kernel keeps its arrays."""

from sparsetir.errors import InputError
from sparsetir.runtime import arrays, cuda
from sparsetir.runtime.arguments import Arguments
from sparsetir.runtime.signature import Signature
from sparsetir.runtime.views import View


def device_of(signature: Signature, views: dict[str, View], kind: str) -> str:
    """The one device of that ``kind``, "cpu" or "cuda", that holds all the arrays."""
    first: str | None = None
    for name, view in views.items():
        label = signature.buffers[name].label
        if view.device.partition(":")[0] != kind:
            can_upload = view.device == "cpu" and not signature.buffers[name].written
            hint = "; move it there, or pass it to bind(), which uploads it once" * can_upload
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


def keep(signature: Signature, given: Arguments, kind: str) -> Arguments:
    """``given``, with private copies of the structure and of host arrays that a GPU needs."""
    uploads = {
        name
        for name, view in given.shared.items()
        if kind == "cuda" and view.device == "cpu" and not signature.buffers[name].written
    }
    placed = {name: view for name, view in given.views.items() if name not in uploads}
    device = device_of(signature, placed, kind) if given.views else kind
    private, shared = dict(given.private), {}
    for name, view in given.shared.items():
        alignment = signature.buffers[name].alignment
        if name in uploads:
            view = view.upload(device)
        elif name not in signature.structure:
            shared[name] = view
            continue
        is_ours = name in uploads or arrays.frozen_storage(view.array) is not None
        private[name] = view if is_ours and view.is_ready(alignment) else view.copy(alignment)
    return Arguments(given.scalars, private, shared, given.extents)
