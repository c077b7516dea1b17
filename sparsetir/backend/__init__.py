"""Builds kernels."""

from tvm import IRModule
from tvm.tirx import PrimFunc

from sparsetir.backend.artifacts import cpu_artifact, cuda_artifact
from sparsetir.backend.cuda.executors import (
    AnyGpuExecutor,
    GpuExecutor,
    SimulatedExecutor,
    check_fit,
    choose_arch,
)
from sparsetir.errors import InputError
from sparsetir.ir.program import only_function
from sparsetir.runtime import Kernel
from sparsetir.runtime.hardware import needs_of
from sparsetir.runtime.native import NativeExecutor

__all__ = ["build"]

TARGETS = ("cpu", "cuda", "cuda-sim")


def build(
    func_or_mod: PrimFunc | IRModule,
    target: str = "cpu",
    arch: str | None = None,
    *,
    deterministic: bool = False,
) -> Kernel:
    """Compiles a function of any stage.

    ``target`` is ``"cpu"`` (also ``"llvm"``), ``"cuda"`` or ``"cuda-sim"``. Each top-level loop
    nest with no parallel or bound loop gets a default schedule. ``arch``, such as ``"sm_90"``,
    names the GPU to compile for, which then need not be present. With ``deterministic``, no
    sum of floats depends on the order in which threads happen to run.
    """
    func, target = only_function(func_or_mod, "build"), target_name(target)
    if target == "cpu":
        if arch is not None:
            raise InputError(f"arch names a GPU, but the target is {target!r}")
        artifact, library = cpu_artifact(func, deterministic)
        executor = NativeExecutor(library, artifact.source, "cpu", needs_of(None))
        # Loaded now, so that a fault shows here, and a first call is as quick as the next.
        _ = executor.entry
        return Kernel(artifact.signature, executor)
    is_for_one_gpu = target == "cuda" or arch is not None
    on_gpu = AnyGpuExecutor if arch is None else GpuExecutor
    arch = choose_arch(arch, needs_gpu=target == "cuda")
    artifact = cuda_artifact(func, deterministic)
    if is_for_one_gpu:
        check_fit(artifact.signature.name, artifact.source, arch)
    kind = on_gpu if target == "cuda" else SimulatedExecutor
    return Kernel(artifact.signature, kind(artifact.source, arch))


def target_name(target: object) -> str:
    name = "cpu" if target == "llvm" else target
    if not isinstance(name, str) or name not in TARGETS:
        raise InputError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    return name
