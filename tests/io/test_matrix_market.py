import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

CLEAN = "%%MatrixMarket matrix coordinate real general\n% note\n2 3 2\n1 3 1.5\n2 1 -2e1\n"
CLEAN_MATRIX = [[0, 0, 1.5], [-20, 0, 0]]


def mtx(kind, body):
    return f"%%MatrixMarket matrix {kind}\n" + body.replace("|", "\n") + "\n"


@pytest.mark.parametrize("layout", [scipy.sparse.coo_array, np.asarray])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize(
    ("symmetry", "sign"), [("general", 0), ("symmetric", 1), ("skew-symmetric", -1)]
)
def test_reads_what_scipy_writes(load, layout, dtype, symmetry, sign):
    rng = np.random.default_rng(0)
    shape = (6, 6) if sign else (5, 7)
    dense = (rng.normal(0, 50, shape) * (rng.random(shape) < 0.5)).astype(dtype)
    if sign:
        dense = dense + sign * dense.T
    written = io.BytesIO()
    scipy.io.mmwrite(written, layout(dense), symmetry=symmetry)
    matrix = load(written.getvalue())
    assert isinstance(matrix, scipy.sparse.csr_array)
    assert (matrix.dtype, matrix.indices.dtype) == (dtype, np.int32)
    assert matrix.nnz == np.count_nonzero(dense)
    np.testing.assert_array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate pattern general", "1 2 1|1 2", [[0, 1]]),
        ("coordinate pattern symmetric", "2 2 2|1 1|2 1", [[1, 1], [1, 0]]),
        ("coordinate real symmetric", "2 2 1|1 2 5", [[0, 5], [5, 0]]),
        ("coordinate real hermitian", "2 2 1|2 1 5", [[0, 5], [5, 0]]),
        ("coordinate real symmetric", "3 3 2|1 2 5|3 1 7", [[0, 5, 7], [5, 0, 0], [7, 0, 0]]),
        ("coordinate real skew-symmetric", "2 2 2|1 1 0|1 2 5", [[0, 5], [-5, 0]]),
        ("coordinate real general", "1 1 2|1 1 2|1 1 3", [[5]]),
        ("coordinate real general", "1 2 2|1 1 -Inf|1 2 NaN", [[-np.inf, np.nan]]),
        ("coordinate integer general", f"1 1 1|1 1 {2**62 + 1}", [[2**62 + 1]]),
        ("coordinate float general", "1 1 1|1 1 2.5", [[2.5]]),
        ("coordinate integer general", "1 2.0 2|1 1 3.0|1.0 2 1e+05", [[3, 100000]]),
        ("coordinate integer general", f"1 1 1|1 1 {2**53 + 1}.0", [[2**53 + 1]]),
        ("coordinate real general", "2 1 0", [[0], [0]]),
        ("coordinate real general", "0 0 0", np.zeros((0, 0))),
        ("array real general", "0 2", np.zeros((0, 2))),
        ("array real skew-symmetric", "1 1", [[0]]),
    ],
)
def test_small_matrices(load, kind, body, expected):
    np.testing.assert_array_equal(load(mtx(kind, body)).toarray(), expected)


SPELLINGS = {
    "one percent sign": CLEAN[1:],
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "byte order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": CLEAN.replace("note", "Erdös").encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(" ", "\t"),
    "padding": CLEAN.replace("\n", "  \n  "),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "no last newline": CLEAN.rstrip(),
    "late comments": CLEAN.replace("1.5\n", "1.5 % first\n% more\n"),
    "fortran exponent": CLEAN.replace("-2e1", "-0.2D+02"),
    "plus sign": CLEAN.replace("1.5", "+1.5"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_matter(load, spelling):
    np.testing.assert_array_equal(load(SPELLINGS[spelling]).toarray(), CLEAN_MATRIX)


REAL = "coordinate real general"
INTEGER = "coordinate integer general"


@pytest.mark.parametrize(
    ("kind", "body", "line", "cause"),
    [
        ("coordinate complex general", "1 1 1|1 1 1 0", 1, "complex"),
        ("coordinate real", "1 1 0", 1, "expected a banner"),
        ("coordinate real diagonal", "1 1 0", 1, "'diagonal'"),
        ("array pattern general", "1 1", 1, "cannot be 'pattern'"),
        ("coordinate pattern skew-symmetric", "2 2 1|2 1", 1, "cannot be 'pattern'"),
        (REAL, "% only a comment", 2, "sizes is missing"),
        (REAL, "2 2", 2, "expected 'rows columns entries'"),
        (REAL, "-2 2 0", 2, "negative"),
        (REAL, f"2 2 {10**12}", 2, "the limit is 20,000,000,000"),
        (REAL, f"{10**12} 2 0", 2, "the limit is 500,000,000"),
        pytest.param(REAL, "9" * 5000 + " 2 0", 2, "past the limit", id="5000 digits"),
        ("array real general", "1000000 1000000|1", 2, "the limit is 20,000,000,000"),
        (REAL, "2 2 2|1 1 1", 3, "declares 2 entries, but it ends after 1"),
        ("array real general", "2 2|1|2|3", 5, "declares 4 entries, but it ends after 3"),
        (REAL, "2 2 1|1 1 1||2 2 1", 5, "more entries follow the 1"),
        (REAL, "2 2 1|1 1", 3, "expected 'row column value'"),
        (REAL, "2 2 1|1 1 2 3", 3, "expected 'row column value'"),
        ("coordinate pattern general", "2 2 1|1 1 2", 3, "expected 'row column'"),
        ("array real general", "2 2|1 2|3 4", 3, "expected 'value'"),
        (REAL, "2 2 1|1 1 1,5", 3, "decimal point"),
        (REAL, "2 2 1|1 1 1.5e", 3, "'1.5e' is not a number"),
        (REAL, "2 2 1|1 1 1_0", 3, "not a number"),
        (REAL, "2 2 1|1 1 1\0", 3, "not a number"),
        (REAL, "2 2 1|1 1 1e999", 3, "past the limit of float64"),
        (REAL, "2 2 1|1.5 1 1", 3, "row '1.5' is not an integer"),
        (INTEGER, "2 2 1|1 1 1.5", 3, "value '1.5' is not an integer"),
        (INTEGER, f"2 2 1|1 1 {2**63}", 3, "past the limit"),
        ("coordinate integer skew-symmetric", f"2 2 1|2 1 {-(2**63)}", 3, "past the limit"),
        (REAL, "2 2 1|0 1 1", 3, "counts from 1"),
        (REAL, "2 2 2|1 1 1|% gap||1 3 1", 6, "column 3 is outside 1 to 2"),
        (REAL, f"2 2 1|{2**32 + 1} 1 1", 3, "outside 1 to 2"),
        ("coordinate real symmetric", "2 3 0", 2, "must be square"),
        ("coordinate real symmetric", "2 2 2|2 1 5|1 2 5", 4, "mirrors the one on line 3"),
        ("coordinate real skew-symmetric", "2 2 1|1 1 5", 3, "zero diagonal"),
    ],
)
def test_refusal_gives_line_and_cause(refusal, kind, body, line, cause):
    message = refusal(mtx(kind, body))
    assert message.startswith(f", line {line}: ")
    assert cause in message


def test_repeats_that_overflow_are_refused(refusal):
    assert "does not fit in int64" in refusal(mtx(INTEGER, f"1 1 2|1 1 {2**62}|1 1 {2**62}"))


def test_endless_line_is_refused(refusal):
    assert refusal(mtx(REAL, "1 1 1|" + "1" * 3_000_000)).startswith(", line 3: the line is longer")


def test_large_file_keeps_values_and_line_numbers(load, refusal):
    count = 200_000
    lines = [f"{row} 1 {row}" for row in range(1, count + 1)]
    lines.insert(count - 10, "% a late comment")
    text = mtx(INTEGER, "|".join([f"{count} 1 {count}", *lines]))
    np.testing.assert_array_equal(load(text).toarray()[:, 0], np.arange(1, count + 1))
    all_but_last = text.removesuffix(lines[-1] + "\n")
    for last in ("1 2 1", "1 x 1"):
        assert refusal(all_but_last + last).startswith(f", line {count + 3}: ")
