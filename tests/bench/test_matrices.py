import numpy as np
import pytest
import scipy.sparse

from sparsetir import InputError
from sparsetir.bench._device import Device
from sparsetir.bench._matrices import benchmark_matrices, power_law_graph

SIMULATOR = Device.open("cuda-sim")


def saved(path, matrix):
    path.parent.mkdir(exist_ok=True)
    scipy.sparse.save_npz(path, scipy.sparse.csr_array(matrix))
    return str(path)


def test_generated_graph_is_repeatable_and_has_hubs():
    graph = power_law_graph(5000, 25_000)
    assert (graph != power_law_graph(5000, 25_000)).nnz == 0
    assert graph.dtype == np.float32
    assert graph.has_canonical_format
    degrees = np.diff(graph.indptr)
    assert degrees.max() > 50 * np.median(degrees)


def test_files_become_sorted_float32(tmp_path):
    file = saved(tmp_path / "a.npz", (np.int8([100, 7, 100]), [2, 0, 2], [0, 3]))
    [(name, matrix)] = benchmark_matrices([file], SIMULATOR)
    assert (name, matrix.dtype) == ("a.npz", np.float32)
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([0, 2], [7, 200])


def test_files_of_one_name_are_told_apart(tmp_path):
    files = [saved(tmp_path / folder / "a.npz", [[1]]) for folder in "xy"]
    assert [name for name, _ in benchmark_matrices(files, SIMULATOR)] == files


@pytest.mark.parametrize(
    ("value", "cause"), [(0, "no entries"), (np.nan, "NaN"), (1e300, "too large for float32")]
)
def test_matrix_that_cannot_be_checked_is_refused(tmp_path, value, cause):
    with pytest.raises(InputError, match=cause):
        benchmark_matrices([saved(tmp_path / "a.npz", [[value]])], SIMULATOR)
