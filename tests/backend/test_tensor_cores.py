"""``tensorize``, on a product of single tiles."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import s_tir

import sparsetir as st
from sparsetir.schedule import wmma
from tests.kernels.snippets import function

SIM = "cuda-sim"


def product(m, n, dtype, stride=16, start=0):
    """Multiplies the 16 columns of A from ``start`` by B."""
    body = f"""
        M = T.dense_fixed({m})
        N = T.dense_fixed({n})
        K = T.dense_fixed(16)
        Stride = T.dense_fixed({stride})
        Tile = T.dense_fixed(2)
        A = T.match_sparse_buffer(a, (Tile, M, Stride), "{dtype}")
        B = T.match_sparse_buffer(b, (K, N), "{dtype}")
        C = T.match_sparse_buffer(c, (Tile, M, N))
        with T.sp_iter([Tile, M, N, K], "SSSR", "product") as [t, i, j, k]:
            with T.init():
                C[t, i, j] = 0.0
            C[t, i, j] += T.cast(A[t, i, k + {start}], "float32") * T.cast(B[k, j], "float32")
        """
    return st.Schedule(st.lower_sparse_iter(function("a, b, c", body)))


def in_fragments(sch):
    """The first loop of each step: fill, the two loads, mma and store."""
    tile, row, *_ = sch.get_loops("product0")
    a = sch.cache_read("product0", "A", "wmma.matrix_a")
    b = sch.cache_read("product0", "B", "wmma.matrix_b")
    c = sch.cache_write("product0", "C", "wmma.accumulator")
    sch.reverse_compute_at(c, tile)
    sch.compute_at(a, tile)
    sch.compute_at(b, tile)
    fill = sch.decompose_reduction("product0", row)
    sch.bind(tile, "blockIdx.x")
    fill, a, b, c = (sch.get_loops(block)[-2] for block in (fill, a, b, c))
    return fill, a, b, row, c


def tensorized(sch, cores, **other):
    names = {role: getattr(cores, role) for role in ("fill", "load_a", "load_b", "mma", "store")}
    for loop, name in zip(in_fragments(sch), (names | other).values(), strict=True):
        sch.tensorize(loop, name)
    return sch


def check(rng, sch, cores, dtype):
    a, b = rng.integers(-4, 5, (2, cores.m, 16)), rng.integers(-4, 5, (16, cores.n))
    c = np.full((2, cores.m, cores.n), np.nan, "float32")
    profile = st.build(sch.mod, SIM).profile(a.astype(dtype), b.astype(dtype), c)
    assert_array_equal(c, a @ b)
    assert profile.mma_operations == 2


# The operators' tests have both shapes in bfloat16, through shared memory.
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [("m16n16k16", np.float16), ("m8n32k16", np.float16), ("m32n8k16", ml_dtypes.bfloat16)],
)
def test_shapes_and_types(rng, shape, dtype):
    name = np.dtype(dtype).name
    cores = wmma(shape, name, "global")
    check(rng, tensorized(product(cores.m, cores.n, name), cores), cores, dtype)


def test_a_tensorized_store_keeps_its_padding():
    sch = product(16, 16, "float16")
    output = sch.cache_write("product0", "C", "shared")
    tile = sch.get_loops("product0")[0]
    sch.reverse_compute_at(output, tile)
    store = sch.write_at(tile, "product0", 0, "wmma.accumulator")
    sch.storage_align(store, 0, -2, 8, 4)
    sch.tensorize(sch.get_loops(store)[-2], wmma().store)
    assert "buffer_dim_align" in sch.mod.script()


def stock_generators():
    """Importing TVM's module would parse every intrinsic that it has, which is very slow."""
    path = Path(s_tir.__file__).parent / "tensor_intrin" / "cuda.py"
    module, names = ast.parse(path.read_text("utf-8")), {}
    module.body = [
        node
        for node in module.body
        if isinstance(node, ast.ImportFrom) or getattr(node, "name", "").startswith("get_wmma")
    ]
    exec(compile(module, path, "exec"), names)
    return names["get_wmma_fill_intrin"], names["get_wmma_sync_intrin"]


def test_stock_intrinsics_work_beside_ours(rng):
    cores, (fill, mma) = wmma("m16n16k16", "float16", "global"), stock_generators()
    s_tir.TensorIntrin.register("test_fill", *fill(16, 16, 16, "float32"), override=True)
    s_tir.TensorIntrin.register(
        "test_mma", *mma(16, 16, 16, "float16", "float32", False), override=True
    )
    sch = tensorized(product(16, 16, "float16"), cores, fill="test_fill", mma="test_mma")
    check(rng, sch, cores, np.float16)


def test_an_intrinsic_that_a_user_registers(rng):
    cores = wmma("m16n16k16", "float16", "global")
    description = """
        C = T.match_buffer(c, (16, 16), scope="wmma.accumulator")
        with T.sblock("root"):
            for i, j in T.grid(16, 16):
                C[i, j] = T.float32(0)
        """
    implementation = """
        C = T.match_buffer(c, (16, 16), scope="wmma.accumulator", offset_factor=1)
        with T.sblock("root"):
            T.reads()
            T.writes(C[0:16, 0:16])
            T.tvm_fill_fragment(C.data, 16, 16, 16, C.elem_offset // 256, T.float32(0))
        """
    functions = (function("c", body) for body in (description, implementation))
    s_tir.TensorIntrin.register("test_own_fill", *functions, override=True)
    sch = tensorized(product(16, 16, "float16"), cores, fill="test_own_fill")
    check(rng, sch, cores, np.float16)


def test_refusals_change_nothing():
    cores, sch = wmma("m16n16k16", "float16", "global"), product(16, 16, "float16")

    def refuse(loop, name, message):
        before = sch.mod.script()
        with pytest.raises(st.ScheduleError, match=message):
            sch.tensorize(loop, name)
        assert sch.mod.script() == before

    refuse(sch.get_loops("product0")[1], cores.mma, "has an init; decompose_reduction")
    fill, a, _, mma, _ = in_fragments(sch)
    refuse(mma, "unheard_of", "no intrinsic is registered as 'unheard_of'")
    refuse(mma, cores.mma_transposed, r"computes C\[i, j\] = .*B\[j, r\].*, but this computes")
    refuse(fill, wmma("m8n32k16").fill, r"over \[8, 32\], but .* over \[16, 16\]")
    refuse(a, wmma("m16n16k16", "bfloat16", "global").load_a, "in bfloat16 .* in float16")
    refuse(a, wmma("m16n16k16").load_a, "needs A in shared memory, but it is in global")


@pytest.mark.parametrize(("stride", "start"), [(20, 0), (32, 8)])
def test_a_misaligned_tile_is_refused(stride, start):
    cores = wmma("m16n16k16", "float16", "global")
    with pytest.raises(st.ScheduleError, match="tile of A to start on a multiple of 32 bytes"):
        st.build(tensorized(product(16, 16, "float16", stride, start), cores).mod, SIM)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["m4n4k4"], "m4n4k4"), (["m8n32k16", "int8"], "int8"), (["m8n32k16", "float16", "x"], "'x'")],
)
def test_wmma_names_what_it_lacks(arguments, message):
    with pytest.raises(st.ScheduleError, match=message):
        wmma(*arguments)
