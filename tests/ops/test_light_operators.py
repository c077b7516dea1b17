"""What pooling, the edge softmax and RoPE share: the plan protocol, and clean machine code."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetir as st
from sparsetir import ops
from sparsetir._toolchain.resources import resources_of
from sparsetir.backend.artifacts import cuda_artifact
from tests.ops.matrices import integers, shuffled

MATRIX = shuffled(np.random.default_rng(0), np.tri(4, dtype="float32"))
# The plan, its arguments, and the shapes of a call's. The sizes are those of the other tests.
CASES = {
    "sparse_pool": (ops.SparsePool, ([[0, 3], [0, 0], [1, 2]], 6, 6, 3, "max", 2, 1), [(3, 6)]),
    "edge_softmax": (ops.EdgeSoftmax, (MATRIX,), [(MATRIX.nnz, 2)]),
    "rope": (ops.RoPE, ([0, 2, 5], 3, 96), [(5, 3, 96), (3, 48), (3, 48)]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan_protocol(rng, name):
    operator, arguments, shapes = CASES[name]
    plan, operands = operator(*arguments), [integers(rng, *shape) for shape in shapes]
    expected, spec = plan(*operands), json.loads(json.dumps(plan.spec))
    assert operator.is_applicable(*arguments) and spec["operator"] == name
    assert_array_equal(ops.from_spec(spec)(*operands), expected)

    assert plan.workspace_size == 0
    assert_array_equal(plan(*operands, workspace=np.empty(0, "uint8")), expected)
    with pytest.raises(st.InputError, match="workspace shares memory"):
        plan(*operands, workspace=operands[0])

    (role,) = plan.default_kernels
    unscheduled = operator(*arguments, kernels={role: plan.program})
    np.testing.assert_allclose(unscheduled(*operands), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def source():
    """One file holds all the kernels, since nvcc spends most of its time on headers."""
    on_gpu = {"target": "cuda-sim"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops.Plan, "_is_trial", True)  # So nothing is built for the simulator.
        plans = [
            ops.SparsePool([[0, 0]], 2, 6, 2, "max", **on_gpu),
            ops.SparsePool([[0, 0]], 2, 6, 2, "avg", dtype="float16", **on_gpu),
            ops.EdgeSoftmax(MATRIX, **on_gpu),
            ops.EdgeSoftmax(MATRIX, dtype="bfloat16", **on_gpu),
            ops.RoPE([0, 1], 3, 96, 20, "neox", dtype="float16", **on_gpu),
            ops.RoPE([0, 1], 3, 96, 96, "interleaved", **on_gpu),
        ]
    heads, kernels = [], []
    for number, plan in enumerate(plans):
        (func,) = plan.default_kernels.values()
        device = cuda_artifact(func).source.split("#include <tvm/ffi/c_api.h>")[0]
        head, start, rest = device.partition('extern "C" __global__')
        heads.append(head)
        kernels.append((start + rest).replace("run_kernel", f"{plan.operator}_{number}"))
    return "\n".join([max(heads, key=len), *kernels])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_no_kernel_spills(source, arch):
    kernels = resources_of(source, arch).kernels
    assert len(kernels) == 6
    assert [kernel.name for kernel in kernels if kernel.spills or kernel.stack] == []
