"""CUDA files from TVM's own code generator."""

import tvm
from tvm import ir, s_tir, tirx
from tvm.backend.cuda import export_cuda_host
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

THREADS = 32


def generate(dtypes, *kernels, scalars=()):
    """The source of ``run(*addresses, *scalars)``, which launches each kernel as one warp.

    ``kernel(thread, *buffers, *scalars)`` returns a list of statements.
    """
    buffers = [buffer(f"B{i}", 1 << 16, dtype) for i, dtype in enumerate(dtypes)]
    addresses = [tirx.Var(f"address{i}", "int64") for i in range(len(dtypes))]
    scalars = [tirx.Var(f"scalar{i}", dtype) for i, dtype in enumerate(scalars)]
    declarations = [
        tirx.DeclBuffer(b, data=tirx.reinterpret(ir.PointerType(ir.PrimType(t), "global"), a))
        for b, t, a in zip(buffers, dtypes, addresses, strict=True)
    ]
    # The launcher's generator knows no bfloat16, so such a kernel casts its addresses itself.
    in_kernel, in_launcher = (declarations, []) if "bfloat16" in dtypes else ([], declarations)

    def launch(kernel):
        thread = tirx.Var("threadIdx.x", "int32")
        body = _sequence([*in_kernel, *kernel(thread, *buffers, *scalars)])
        axis = tirx.IterVar(ir.Range(0, THREADS), thread, tirx.IterVar.ThreadIndex, "threadIdx.x")
        return tirx.AttrStmt(axis, "thread_extent", tirx.const(THREADS), body)

    body = _sequence([*in_launcher, *map(launch, kernels)])
    function = tirx.PrimFunc([*addresses, *scalars], body)
    return _export(function.with_attr({"global_symbol": "run", "s_tir": True}))


def buffer(name, length, dtype, scope="global"):
    return tirx.decl_buffer((length,), dtype, name, scope=scope, layout=None)


def vectorized(lanes, thread, statement):
    """``statement(i)`` for the thread's ``lanes`` consecutive elements, as one vector."""
    if lanes == 1:
        return statement(thread)
    lane = tirx.Var("lane", "int32")
    return tirx.For(lane, 0, lanes, tirx.ForKind.VECTORIZED, statement(thread * lanes + lane))


def _sequence(statements):
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]


def _export(function):
    # Not the stock pipeline, which would insert barriers and compute bfloat16 as float32.
    passes = tirx.transform
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="cuda_host")
    pipeline = tvm.transform.Sequential(
        [
            passes.BindTarget(target),
            passes.FlattenBuffer(),
            passes.VectorizeLoop(True),
            passes.StmtSimplify(),
            passes.AnnotateEntryFunc(),
            s_tir.transform.InferFragment(),
            passes.SplitHostDevice(),
            passes.MakePackedAPI(),
        ]
    )
    host, devices = split_host_device_mods(pipeline(tvm.IRModule({"run": function})))
    host = passes.LowerIntrin()(passes.LowerTVMBuiltin()(host))
    devices = {key: passes.LowerIntrin()(module) for key, module in devices.items()}
    return export_cuda_host(tir_to_runtime(host, devices, target.host))
