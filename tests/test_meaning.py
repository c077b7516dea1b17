"""The rules of the language, with answers worked out by hand from ``small_matrix``."""

import numpy as np
import pytest

from sparsetir import InputError
from tests.kernels import garbage
from tests.kernels.small_matrix import OLD, run
from tests.kernels.snippets import floats, function, ints


class TestVariablesAreCoordinates:
    def test_only_stored_points_are_visited(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            M[i, j] = 10 * i + j
        with T.sp_iter([T.fuse(O, Row, Entry)], "SSS") as [o, i, j]:
            B[i, j] = 10 * i + j
        """
        out = run(executor, body)
        assert out.m == [[OLD, 1, OLD, 3], [OLD] * 4, [20, 21, OLD, OLD]]
        assert out.b == [1, 3, 20, 21]

    def test_attach_at_a_row_out_of_range_visits_nothing(self, executor):
        body = """
        with T.sp_iter([Col, T.attach(J, Col)], "SR") as [c, j]:
            with T.init():
                Z[c] = 0.0
            Z[c] += A[c, j] * X[j]
        """
        assert run(executor, body).z == [3020, 0, 54, 0]


class TestAnyCoordinate:
    def test_reads_of_what_is_not_stored_give_zero(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            B[i, j] = A[j, i] + X[j - 1] + X[j + 1]
        with T.sp_iter([I], "S") as [i]:
            Y[i] = D[0, i, 1] + M[i + 2, 0] + M[0, i - 3]
        """
        out = run(executor, body)
        assert out.b == [101, 100, 10, 101]
        assert out.y == [2 + OLD, 0, 5]

    def test_stores_to_what_is_not_stored_are_dropped(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            B[i, j - 2] = A[i, j]
            M[i, j + 1] = A[i, j]
        with T.sp_iter([Col], "S") as [c]:
            Y[c - 2] = X[c]
        """
        out = run(executor, body)
        assert out.b == [3, OLD, OLD, OLD]
        assert out.m == [[OLD, OLD, 2, OLD], [OLD] * 4, [OLD, 4, 5, OLD]]
        assert out.y == [100, 1000, OLD]

    def test_default_value(self, executor):
        body = """
        with T.sp_iter([I, Col], "SS") as [i, c]:
            M[i, c] = A[i + 1, c]
        """
        assert run(executor, body, default_value=-1).m == [[-1] * 4, [4, 5, -1, -1], [-1] * 4]

    def test_an_own_variable_is_a_position_and_any_other_finds_its_first_match(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            B[i, j] = A[i, j] * 10 + A[i, T.min(j, 3)]
        """
        assert run(executor, body, indices=ints(1, 1, 0, 0)).b == [22, 32, 44, 54]

    def test_an_own_variable_under_another_row_is_a_coordinate(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            B[i, j] = A[2 - i, j]
        """
        assert run(executor, body).b == [5, 0, 0, 2]

    def test_an_unsorted_axis_is_scanned(self, executor):
        body = """
        with T.sp_iter([I, Col], "SS") as [i, c]:
            M[i, c] = A[i, c]
        """
        unsorted = {"indptr": ints(0, 3, 3, 4), "indices": ints(3, 0, 3, 1)}
        out = run(executor, body, sorted=False, **unsorted)
        assert out.m == [[3, 0, 0, 2], [0] * 4, [0, 5, 0, 0]]

    def test_order_is_checked_only_on_the_axes_that_are_searched(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            B[i, j] = A[i, j] * D[0, i, j]
        """
        assert run(executor, body, indices=ints(3, 1, 1, 0)).b == [6, 6, 20, 20]
        with pytest.raises(InputError, match="entry_indices"):
            run(executor, body, entry_indices=ints(3, 1, 0, 1))

    def test_a_lookup_may_depend_on_a_value_computed_earlier(self, executor):
        body = """
        Last = T.alloc_sparse_buffer((I,), "int32")
        with T.sp_iter([I, J], "SR") as [i, j]:
            with T.init():
                Last[i] = -1
            Last[i] = T.max(Last[i], j)
        with T.sp_iter([I], "S") as [i]:
            Y[i] = A[i, Last[i]]
        """
        assert run(executor, body).y == [3, 0, 5]

    def test_extra_storage_extends_a_vector(self, executor):
        lengths = function(
            "ends, y",
            """
            I = T.dense_fixed(3)
            Ends = T.match_sparse_buffer(ends, (I,), "int32", extra_storage=1)
            Y = T.match_sparse_buffer(y, (I,), "int32")
            with T.sp_iter([I], "S") as [i]:
                Y[i] = Ends[i + 2] - Ends[i + 1]
            """,
        )
        y = garbage(3, "int32")
        executor(lengths)(ints(0, 2, 3, 7), y)
        assert y.tolist() == [1, 4, -7]


class TestInitComesFirst:
    def test_before_any_update(self, executor):
        body = """
        with T.sp_iter([I, Col], "SR") as [i, c]:
            with T.init():
                Y[i] = i
            Y[2 - i] += X[c]
        """
        assert run(executor, body).y == [1111, 1112, 1113]

    def test_a_later_writer_initialises_only_its_spatial_points(self, executor):
        body = """
        with T.sp_iter([I], "S") as [i]:
            Y[i] = 9.0
        with T.sp_iter([O, Row, Entry], "SSR") as [o, i, j]:
            with T.init():
                Y[i] = 0.0
            Y[i] += D[o, i, j]
        """
        assert run(executor, body).y == [5, 9, 9]

    def test_an_init_may_read_its_output(self, executor):
        body = """
        with T.sp_iter([I, J], "SR") as [i, j]:
            with T.init():
                Y[i] = Y[i] * 2
            Y[i] += A[i, j]
        """
        assert run(executor, body, y=floats(10, 20, 30)).y == [25, 40, 69]

    def test_without_an_init_the_output_accumulates(self, executor):
        body = """
        with T.sp_iter([I, J], "SR") as [i, j]:
            Y[i] += A[i, j]
        """
        assert run(executor, body).y == [OLD + 5, OLD, OLD + 9]


class TestAFirstWriterLeavesNoGarbage:
    def test_rows_that_are_not_stored(self, executor):
        body = """
        with T.sp_iter([O, Row, Entry], "SSR") as [o, i, j]:
            with T.init():
                Y[i] = 10 * i
            Y[i] += D[o, i, j]
        """
        assert run(executor, body).y == [5, 10, 29]

    @pytest.mark.parametrize("letters", ["RS", "SR"])
    def test_empty_columns(self, executor, letters):
        body = f"""
        with T.sp_iter([I, J], "{letters}") as [i, j]:
            with T.init():
                Z[j] = X[j]
            Z[j] += A[i, j]
        """
        assert run(executor, body).z == [5, 17, 100, 1003]

    def test_a_spatial_axis_that_the_init_does_not_use(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            with T.init():
                Y[i] = 0.0
            Y[i] += A[i, j]
        """
        assert run(executor, body).y == [5, 0, 9]

    def test_each_output_of_an_init_is_judged_by_itself(self, executor):
        body = """
        with T.sp_iter([Col], "S") as [c]:
            Z[c] = 9.0
        with T.sp_iter([O, Row, Entry], "SSR") as [o, i, j]:
            with T.init():
                Y[i] = 0.0
                Z[i] = 1.0
            Y[i] += D[o, i, j]
            Z[i] *= D[o, i, j]
        """
        out = run(executor, body)
        assert (out.y, out.z) == ([5, 0, 9], [6, 9, 20, 9])


class TestSerialOrder:
    def test_a_fold_that_does_not_commute(self, executor):
        body = """
        with T.sp_iter([I, J], "SR") as [i, j]:
            with T.init():
                Y[i] = 1.0
            Y[i] = Y[i] * 10 + A[i, j]
        """
        assert run(executor, body).y == [123, 1, 145]

    def test_the_last_store_wins(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            Z[j] = A[i, j]
        """
        assert run(executor, body).z == [4, 5, OLD, 3]

    def test_a_point_sees_what_earlier_points_wrote(self, executor):
        body = """
        with T.sp_iter([Col], "S") as [c]:
            Z[c] = Z[c - 1] + X[c]
        """
        assert run(executor, body).z == [1, 11, 111, 1111]

    def test_scattered_max_min_and_product(self, executor):
        body = """
        with T.sp_iter([I, J], "RS") as [i, j]:
            with T.init():
                Z[j] = 3.0
                M[0, j] = 3.0
                M[1, j] = 1.0
            Z[j] = T.max(Z[j], A[i, j])
            M[0, j] = T.min(M[0, j], A[i, j])
            M[1, j] *= A[i, j]
        """
        out = run(executor, body)
        assert out.z == [4, 5, 3, 3]
        assert out.m == [[3, 2, 3, 3], [4, 10, 1, 3], [OLD] * 4]


class TestNesting:
    def test_an_init_runs_each_time_its_iteration_is_entered(self, executor):
        body = """
        with T.sp_iter([I, Col], "SS") as [i, c]:
            with T.sp_iter([J], "R") as [j]:
                with T.init():
                    Y[i] = c
                Y[i] += A[i, j]
            M[i, c] = Y[i]
        """
        assert run(executor, body).m == [[5, 6, 7, 8], [0, 1, 2, 3], [9, 10, 11, 12]]

    def test_rows_that_the_enclosing_iteration_skips_are_initialised(self, executor):
        body = """
        with T.sp_iter([O, Row], "SS") as [o, i]:
            with T.sp_iter([Entry], "R") as [j]:
                with T.init():
                    Y[i] = 1.0
                Y[i] += D[o, i, j]
            Y[i] *= 2.0
        """
        assert run(executor, body).y == [12, 1, 20]

    def test_each_point_has_its_own_temporaries(self, executor):
        body = """
        with T.sp_iter([I], "S") as [i]:
            Dense = T.alloc_sparse_buffer((Col,))
            total: T.float32 = 0.0
            with T.sp_iter([Col], "S") as [c]:
                Dense[c] = A[i, c]
            with T.sp_iter([J], "R") as [j]:
                total += Dense[j] + Dense[j + 1]
            Y[i] = total
        """
        assert run(executor, body).y == [5, 0, 14]


class TestStockTVMScript:
    def test_loops_and_conditions_inside_an_iteration(self, executor):
        body = """
        with T.sp_iter([I, J], "SS") as [i, j]:
            steps: T.int32 = 0
            rest: T.float32 = A[i, j]
            while rest > 1.0:
                rest = rest / 2.0
                steps += 1
            for k in range(1, j + 1):
                if k % 2 == 1 or i > 0:
                    steps += 10 * k
                else:
                    steps += 100
            B[i, j] = T.if_then_else(i == 0 and j == 1, -steps, steps)
        """
        assert run(executor, body).b == [-11, 142, 2, 13]

    def test_an_iteration_inside_a_loop_and_a_block_after_it(self, executor):
        body = """
        for step in range(3):
            with T.sp_iter([I, J], "SS") as [i, j]:
                M[i, j] += step * A[i, j]
        for r, k in T.grid(3, 6):
            with T.block("row_sum"):
                T.where(k < 4)
                vr = T.axis.spatial(3, r)
                vk = T.axis.reduce(4, k)
                with T.init():
                    Y[vr] = 0.0
                Y[vr] += M[vr, vk] + A[vr, vk]
        """
        assert run(executor, body, m=np.zeros((3, 4), "float32")).y == [20, 0, 36]

    def test_integer_division_rounds_as_written(self, executor):
        body = """
        with T.sp_iter([Col], "S") as [c]:
            M[0, c] = (c - 3) // 2
            M[1, c] = T.truncdiv(c - 3, 2)
            M[2, c] = (c - 3) % 2 * 10 + T.truncmod(c - 3, 2)
            Z[c] = T.cast(X[c] * -0.15, "int32")
        """
        out = run(executor, body)
        assert out.m == [[-2, -1, -1, 0], [-1, -1, 0, 0], [9, 0, 9, 0]]
        assert out.z == [0, -1, -15, -150]


@pytest.mark.parametrize(
    ("idtype", "dtype", "entries", "total"),
    [
        ("int64", "float64", [1, 2.0**-40], 1 + 2.0**-40),
        ("int16", "int64", [2**60, 1], 2**60 + 1),
        ("uint8", "uint8", [200, 100], 44),
    ],
)
def test_types_of_indices_and_values(executor, idtype, dtype, entries, total):
    sums = function(
        "a, y, z, indptr, indices",
        f"""
        I = T.dense_fixed(2, "{idtype}")
        J = T.sparse_variable(I, (201, 2), (indptr, indices), "{idtype}")
        A = T.match_sparse_buffer(a, (I, J), "{dtype}")
        Y = T.match_sparse_buffer(y, (I,), "{dtype}")
        Z = T.match_sparse_buffer(z, (I,), "{dtype}")
        with T.sp_iter([I, J], "SR") as [i, j]:
            with T.init():
                Y[i] = 0
            Y[i] += A[i, j]
        with T.sp_iter([I], "S") as [i]:
            Z[i] = A[i, 199 + i] + A[i, 258 + i]
        """,
    )
    y, z = np.full(2, 9, dtype), np.full(2, 9, dtype)
    indptr, indices = np.array([0, 0, 2], idtype), np.array([3, 200], idtype)
    executor(sums)(np.array(entries, dtype), y, z, indptr, indices)
    assert (y.tolist(), z.tolist()) == ([0, total], [0, entries[1]])


def test_a_half_precision_sum_widens_its_operands(executor):
    dot = function(
        "a, x, y",
        """
        I = T.dense_fixed(1)
        K = T.dense_fixed(2)
        A = T.match_sparse_buffer(a, (I, K), "float16")
        X = T.match_sparse_buffer(x, (K,), "float16")
        Y = T.match_sparse_buffer(y, (I,), "float16")
        with T.sp_iter([I, K], "SR") as [i, k]:
            with T.init():
                Y[i] = 0.0
            Y[i] += A[i, k] * X[k]
        """,
    )
    # Each product is beyond float16.
    y = garbage(1, "float16")
    executor(dot)(np.array([[300, -300]], "float16"), np.array([301, 300], "float16"), y)
    assert y.tolist() == [300]
