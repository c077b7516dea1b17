import numpy as np
import pytest

CLEAN = "3, 4, 3\n0 2 2 3 \n3 0 1 \n"


@pytest.mark.parametrize(
    "text",
    [CLEAN, CLEAN.rstrip(), "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"), CLEAN.replace(",", "")],
)
def test_reads_ones_in_stored_order(load, text):
    matrix = load(text, "a.smtx")
    assert matrix.indices.tolist() == [3, 0, 1]
    np.testing.assert_array_equal(matrix.toarray(), [[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]])


def test_no_entries(load):
    matrix = load("2, 3, 0\n0 0 0\n\n", "a.smtx")
    assert (matrix.shape, matrix.nnz) == ((2, 3), 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2, 2|0 1 2|0 1", "line 1: expected 'rows, columns, entries'"),
        (f"2, 2, {10**12}|0 1 2|0 1", "line 1: declares 1,000,000,000,000 entries; the limit"),
        ("2, 2, 2|0 2|0 1", "line 2: indptr has 2 items; expected 3"),
        ("2, 2, 2|1 1 2|0 1", "line 2: indptr starts at 1"),
        ("2, 2, 2|0 3 2|0 1", "line 2: indptr falls from 3 to 2"),
        ("2, 2, 2|0 1 1|0 1", "line 2: indptr ends at 1, but there are 2 entries"),
        ("2, 2, 2|0 1 2", "line 2: the file is cut short: indices is missing"),
        ("2, 2, 2|0 1 2|0", "line 3: indices has 1 items; expected 2"),
        ("2, 2, 2|0 1 2|0 1 1", "line 3: indices has 3 items; expected 2"),
        ("2, 2, 2|0 1 2|0 2", "line 3: indices[1] is 2, outside [0, 2)"),
        ("2, 2, 2|0 1 2|-1 0", "line 3: indices[0] is -1"),
        ("2, 2, 2|0 1 2|0 1.5", "line 3: the indices item '1.5' is not an integer"),
        ("2, 2, 2|0 1 2|0 1|5 7", "line 4: expected the end of the file"),
    ],
)
def test_refusal_gives_line_and_cause(refusal, text, message):
    assert message in refusal(text.replace("|", "\n"), "a.smtx")
