"""The primitives that TVM carries out."""

import numpy as np
from tvm import s_tir

import sparsetir as st
from tests.kernels import Case
from tests.kernels.snippets import function
from tests.schedule.subjects import (
    CHAIN,
    CSR,
    CSR_PARAMETERS,
    FUSED_SDDMM,
    IN_PLACE,
    MATMUL,
    PADDING,
    REPEAT,
    SPMM,
    STENCIL,
    TRANSPOSED,
    TWINS,
    check,
    extents,
    lowered,
    names,
    refuse,
)


def blocks(sch):
    return names(sch, sch.get_child_blocks("root"))


def test_compute_at():
    sch = lowered(STENCIL)
    sch.compute_at("double", sch.split(sch.get_loops("window")[0], [None, 5])[0])
    assert extents(sch, "double") == ["3", "7"]
    check(sch, STENCIL)


def test_reverse_compute_at():
    sch = lowered(TWINS)
    sch.reverse_compute_at("add", sch.get_loops("double")[0])
    check(sch, TWINS)
    sch = lowered(MATMUL)
    sch.decompose_reduction("product", sch.get_loops("product")[2])
    sch.reverse_compute_at("bias", sch.split(sch.get_loops("product_update")[0], [None, 2])[0])
    assert extents(sch, "bias") == ["4", "2", "4"]
    check(sch, MATMUL)


def test_a_row_search_moves_into_a_fused_loop():
    sch = lowered(FUSED_SDDMM)
    entries, _ = sch.get_loops("sddmm0")
    sch.compute_at("binary_search_block_0_0", entries)
    assert len(sch.get_child_blocks(entries)) == 2
    check(sch, FUSED_SDDMM)


def test_a_fused_loop_has_more_entries_than_columns():
    body = """
        Out = T.match_sparse_buffer(out, (I, J))
        with T.sp_iter([T.fuse(I, J)], "SS", "shift") as [i, j]:
            Out[i, j] = W[i, j] + T.cast(i, "float32")
        """

    def make(_):
        arrays = {"indptr": np.int32([0, 2, 4, 6]), "indices": np.int32([0, 1] * 3)}
        arrays |= {"w": np.ones(6, "float32"), "out": np.zeros(6, "float32")}
        return arrays, {"out": [1, 1, 2, 2, 3, 3]}

    declarations = CSR.replace("(cols, nnz)", "(2, nnz)").replace("(cols)", "(2)")
    parameters = CSR_PARAMETERS.replace("cols: T.int32, ", "")
    case = Case(function(f"out, {parameters}", declarations, body), make)
    sch = lowered(case)
    sch.reverse_compute_at("shift0", sch.get_loops("binary_search_block_0_0")[0])
    check(sch, case)


def test_compute_inline():
    sch = lowered(STENCIL)
    refuse(sch, "compute_inline", "compute_inline", "window")
    sch.compute_inline("double")
    assert blocks(sch) == ["window"]
    check(sch, STENCIL)


def test_reverse_compute_inline():
    sch = lowered(CHAIN)
    sch.reverse_compute_inline("add")
    assert blocks(sch) == ["double"]
    check(sch, CHAIN)


def test_fuse_reduction_epilogue():
    sch = lowered(MATMUL)
    sch.fuse_reduction_epilogue("product", "bias")
    assert blocks(sch) == ["product"]
    check(sch, MATMUL)


def test_merge():
    sch = lowered(TWINS)
    loop = sch.merge(sch.get_loops("double")[0], sch.get_loops("add")[0])
    assert names(sch, sch.get_child_blocks(loop)) == ["double", "add"]
    check(sch, TWINS)
    sch = lowered(STENCIL)
    refuse(sch, "writes B", "merge", sch.get_loops("double")[0], sch.get_loops("window")[0])


def test_loop_partition():
    sch = lowered(CHAIN)
    rows, _ = sch.get_loops("add")
    refuse(sch, "must fit", "loop_partition", rows, [9, None])
    parts = sch.loop_partition(rows, [3, None])
    assert [int(sch.get(part).extent) for part in parts] == [3, 5]
    check(sch, CHAIN)


def test_blockize_of_blocks():
    sch = lowered(TWINS)
    sch.merge(sch.get_loops("double")[0], sch.get_loops("add")[0])
    outer = sch.blockize(["double", "add"])
    assert names(sch, sch.get_child_blocks(outer)) == ["double", "add"]
    check(sch, TWINS)


def test_tensorize():
    def tile(body):
        head = """
            A = T.match_buffer(a, (6,), offset_factor=1)
            B = T.match_buffer(b, (6,), offset_factor=1)
            with T.sblock("root"):
                T.reads(A[0:6])
                T.writes(B[0:6])
                for k in range(6):
            """
        return function("a, b", head.rstrip() + body)

    description = """
                    with T.sblock("double"):
                        v = T.axis.spatial(6, k)
                        B[v] = A[v] * 2"""
    implementation = """
                    B[5 - k] = A[5 - k] + A[5 - k]"""
    s_tir.TensorIntrin.register("test_double", tile(description), tile(implementation), True)
    sch = lowered(CHAIN)
    refuse(sch, "tensorize", "tensorize", sch.get_loops("add")[1], "test_double")
    sch.tensorize(sch.get_loops("double")[1], "test_double")
    assert len(sch.get("double_o").match_buffers) == 2
    check(sch, CHAIN)


def test_transform_layout():
    sch = lowered(CHAIN)
    sch.transform_layout("double", "B", lambda i, j: (j // 4, i, j % 4), pad_value=0.0)
    assert [int(n) for n in sch.get("add").reads[0].source.shape] == [2, 8, 4]
    check(sch, CHAIN)
    refuse(lowered(SPMM), "sparse buffer", "transform_layout", "spmm1", "X", lambda i, j: (j, i))


def test_transform_block_layout():
    sch = lowered(CHAIN)
    sch.transform_block_layout("add", lambda i, j: (i * 6 + j,))
    assert extents(sch, "add") == ["48"]
    check(sch, CHAIN)


def test_unsafe_set_dtype():
    sch = lowered(CHAIN)
    sch.unsafe_set_dtype("double", "B", "float64")
    assert '"float64"' in sch.mod["main"].script()
    check(sch, CHAIN)


def test_cache_inplace():
    sch = lowered(IN_PLACE)
    assert len(sch.cache_inplace("scale", "A", "local")) == 2
    check(sch, IN_PLACE)


def test_cache_index():
    sch = lowered(REPEAT)
    assert len(sch.cache_index("repeat", "global")) == 2
    check(sch, REPEAT)


def test_pad_einsum():
    sch = lowered(MATMUL)
    sch.pad_einsum("product", [5, 5, 5])
    assert extents(sch, "product") == ["10", "5", "10"]
    check(sch, MATMUL)


def test_decompose_padding():
    sch, other = lowered(PADDING), lowered(CHAIN)
    (loop,) = sch.get_loops("pad")
    assert sch.can_decompose_padding("pad", loop)
    assert not other.can_decompose_padding("add", other.get_loops("add")[0])
    sch.decompose_padding("pad", loop)
    assert extents(sch, "pad") == ["8"]
    check(sch, PADDING)


def test_rolling_buffer():
    sch = lowered(STENCIL)
    sch.compute_at("double", sch.split(sch.get_loops("window")[0], [None, 4])[0])
    sch.rolling_buffer("double", "B")
    assert int(sch.get("double").writes[0].source.shape[0]) == 6
    check(sch, STENCIL)


def test_annotate_buffer_access():
    sch = lowered(CHAIN)
    sch.annotate_buffer_access("add", "B", "read", lambda i, j: (i, (0, 6)))
    assert int(sch.get("add").reads[0].region[1].extent) == 6
    check(sch, CHAIN)


def test_a_declared_region_cannot_starve_a_block():
    sch = lowered(STENCIL)
    refuse(sch, "leave out", "annotate_buffer_access", "window", "B", "read", lambda i: (i,))


def test_a_hidden_read_cannot_starve_a_block():
    sch = lowered(STENCIL)
    sch.hide_buffer_access("window", "read", ["B"])
    refuse(sch, "hides", "compute_inline", "double")
    refuse(sch, "hides", "compute_at", "double", sch.get_loops("window")[0])


def test_sampling():
    def samples(seed):
        sch = st.Schedule(CHAIN.func, seed=seed)
        rows, _ = sch.get_loops("add")
        tiles = sch.sample_perfect_tile(rows, 2)
        parts = sch.sample_partitioned_tile(rows, 2, 1, 2)
        assert np.prod(tiles) == np.prod(parts) == 8
        assert sch.sample_categorical([3, 5], [0.0, 1.0]) == 5
        sch.split(rows, tiles)
        sch.compute_at("double", sch.sample_compute_location("double"))
        return sch

    sch, again = samples(1), st.Schedule(CHAIN.func, seed=2)
    assert sch.mod.script() == samples(1).mod.script()
    sch.trace.apply_to_schedule(again)
    assert again.mod.script() == sch.mod.script()
    check(sch, CHAIN)


def test_sparse_blocks_are_not_taken_for_boxes():
    refuse(lowered(SPMM), "variable-length", "transform_block_layout", "spmm1", lambda j, f: (f, j))
    refuse(lowered(SPMM), "variable-length", "pad_einsum", "spmm1", [4, 4])
    refuse(lowered(TRANSPOSED), "scatters", "compute_inline", "transposed1")
