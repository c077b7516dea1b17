"""TVM's code generators, given a function that needs no more lowering."""

import functools
import importlib
import platform
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.backend.cuda import export_cuda_host

from sparsetir._tvm.identifiers import with_harmless_names

_build = importlib.import_module("tvm.tirx.build")


def host_cpu() -> str:
    return str(tvm.target.codegen.llvm_get_system_cpu())


@functools.cache
def vector_registers() -> tuple[int, int]:
    """How many vector registers this processor has, and the bytes in each."""
    target = tvm.target.Target({"kind": "llvm", "mcpu": host_cpu()})
    if platform.machine().lower() in ("aarch64", "arm64"):
        return 32, 16
    for feature, registers in (("avx512f", (32, 64)), ("avx", (16, 32))):
        if tvm.target.codegen.target_has_features(feature, target):
            return registers
    return 16, 16


def write_object_file(func: tirx.PrimFunc, path: Path) -> str:
    """Compiles for this processor, and returns the LLVM IR."""
    target = tvm.target.Target({"kind": "llvm", "mcpu": host_cpu()})
    module = _generate(func, target.with_host(target), tirx.transform.UnrollLoop())
    module.write_to_file(str(path))
    return str(module.inspect_source("ll"))


def cuda_source(func: tirx.PrimFunc) -> str:
    """One file with the kernels and their launcher. It is the same for every architecture."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="cuda_host")
    return str(export_cuda_host(_generate(func, target, s_tir.transform.InferFragment())))


def _generate(func: tirx.PrimFunc, target: Any, own_pass: Any) -> Any:
    passes = tirx.transform
    module = tvm.IRModule({str(func.attrs["global_symbol"]): with_harmless_names(func)})
    for step in (
        passes.BindTarget(target),
        passes.ConvertSSA(),
        own_pass,
        passes.AnnotateEntryFunc(),
        passes.SplitHostDevice(),
        passes.MakePackedAPI(),
    ):
        module = step(module)
    host, devices = _build.split_host_device_mods(module)
    host = passes.LowerIntrin()(passes.LowerTVMBuiltin()(host))
    devices = {device: passes.LowerIntrin()(code) for device, code in devices.items()}
    return _build.tir_to_runtime(host, devices, target.host)
