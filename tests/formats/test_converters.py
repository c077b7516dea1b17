"""The three converters, against plain loops."""

import numpy as np
import pytest

import sparsetir as st

INDPTR, INDICES = [0, 1, 1, 4, 9], [2, 1, 2, 5, 0, 1, 2, 3, 4]


def listed(value):
    if not isinstance(value, np.ndarray):
        return [listed(part) for part in value]
    assert value.dtype == np.int32
    return value.tolist()


def padded(items, width):
    return list(items) + [0] * (width - len(items))


def pieces(items, width):
    return [items[start : start + width] for start in range(0, len(items), width)]


def bucket_of(length, widths):
    return next((k for k, width in enumerate(widths) if length <= width), len(widths) - 1)


def random_rows(rng, count, columns):
    return [rng.integers(0, columns, rng.choice([0, 1, 2, 5, 13])).tolist() for _ in range(count)]


def compressed(rows):
    return np.cumsum([0, *map(len, rows)]), np.array([x for row in rows for x in row], "int64")


def test_column_part_hyb_example():
    rows, columns, mask = st.column_part_hyb(4, 6, INDPTR, INDICES, 1, [1, 2, 4])
    assert listed(rows) == [[[0], [], [2, 3, 3]]]
    assert listed(columns) == [[[[2]], [], [[1, 2, 5, 0], [0, 1, 2, 3], [4, 0, 0, 0]]]]
    assert listed(mask[0][2]) == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]]
    assert columns[0][1].shape == mask[0][1].shape == (0, 2)


def test_condense_example():
    indptr, columns, mask = st.condense(INDPTR, INDICES, 2, 4)
    assert listed(indptr) == [0, 1, 3]
    assert listed(columns) == [[2, 0, 0, 0], [0, 1, 2, 3], [4, 5, 0, 0]]
    assert listed(mask[2]) == [[0, 1, 0, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("seed", range(20))
def test_column_part_hyb(seed):
    rng = np.random.default_rng(seed)
    count, width, parts = (int(x) for x in rng.integers([0, 1, 1], [12, 12, 6]))
    rows, buckets = random_rows(rng, count, width), [[1, 2, 4], [3], [2, 16]][seed % 3]
    ids, columns, masks = ([[[] for _ in buckets] for _ in range(parts)] for _ in range(3))
    for part in range(parts):
        for i, row in enumerate(rows):
            own = [j for j in row if j // -(-width // parts) == part]
            k = bucket_of(len(own), buckets)
            for piece in pieces(own, buckets[k]):
                ids[part][k].append(i)
                columns[part][k].append(padded(piece, buckets[k]))
                masks[part][k].append(padded([1] * len(piece), buckets[k]))
    found = st.column_part_hyb(count, width, *compressed(rows), parts, buckets)
    assert listed(found) == [ids, columns, masks]


@pytest.mark.parametrize("seed", range(20))
def test_condense(seed):
    rng = np.random.default_rng(seed)
    count, t, g = (int(x) for x in rng.integers([0, 1, 1], [12, 5, 5]))
    rows = random_rows(rng, count, 15)
    indptr, columns, masks = [0], [], []
    for window in pieces(rows, t):
        window += [[]] * (t - len(window))
        for group in pieces(sorted({j for row in window for j in row}), g):
            columns.append(padded(group, g))
            masks.append([padded([int(j in row) for j in group], g) for row in window])
        indptr.append(len(columns))
    assert listed(st.condense(*compressed(rows), t, g)) == [indptr, columns, masks]


@pytest.mark.parametrize("seed", range(20))
def test_csf_to_ell3d(seed):
    rng = np.random.default_rng(seed)
    relations = [sorted(rng.choice(9, rng.integers(0, 7), replace=False)) for _ in range(seed % 5)]
    fibers = [random_rows(rng, len(ids), 9) for ids in relations]
    heights, widths = [3, 2, 1], [1, 2, 4]
    expected = [[], [], [], []]
    for k, (height, width) in enumerate(zip(heights, widths, strict=True)):
        indptr, groups = [0], []
        for ids, rows in zip(relations, fibers, strict=True):
            members = [
                (i, piece)
                for i, row in zip(ids, rows, strict=True)
                if bucket_of(len(row), widths) == k
                for piece in pieces(row, width)
            ]
            groups += [g + [(g[-1][0], [])] * (height - len(g)) for g in pieces(members, height)]
            indptr.append(len(groups))
        expected[0].append(indptr)
        expected[1].append([[i for i, _ in group] for group in groups])
        expected[2].append([[padded(row, width) for _, row in group] for group in groups])
        expected[3].append([[padded([1] * len(row), width) for _, row in g] for g in groups])
    entries = compressed([row for rows in fibers for row in rows])
    assert listed(st.csf_to_ell3d(*compressed(relations), *entries, heights, widths)) == expected


@pytest.mark.parametrize(
    ("convert", "arguments", "message"),
    [
        (st.column_part_hyb, (3, 6, INDPTR, INDICES, 1, [1]), "indptr has 5 elements"),
        (st.column_part_hyb, (4, 5, INDPTR, INDICES, 1, [1]), "indices must lie in 0..4"),
        (st.column_part_hyb, (4, 6, INDPTR, INDICES, 0, [1]), "column parts must be a positive"),
        (st.column_part_hyb, (4, 6, INDPTR, INDICES, 1, [2, 1]), "buckets must rise"),
        (st.column_part_hyb, (4, 6, INDPTR, INDICES, 1, []), "buckets must list"),
        (st.column_part_hyb, (4, 6, INDPTR, INDICES, 1, [2**30]), "past the limit"),
        (st.condense, ([0, 2, 1, 2], [0, 1], 2, 2), "indptr"),
        (st.condense, ([0, 1], [-1], 2, 2), "indices must lie"),
        (st.condense, ([0, 1], [0.5], 2, 2), "indices must hold integers"),
        (st.condense, (INDPTR, INDICES, 2, 0), "g must be a positive"),
        (st.condense, (INDPTR, INDICES, 2**20, 2**20), "past the limit"),
        (st.csf_to_ell3d, ([0, 1], [0], [0, 1, 1], [0], [1], [1]), "indptr1 has 3 elements"),
        (st.csf_to_ell3d, ([0, 1], [0], [0, 1], [0], [1], [1, 2]), "2 buckets, but 1 group"),
        (st.csf_to_ell3d, ([0, 1], [0], [0, 1], [0], [2**30], [2**30]), "past the limit"),
    ],
)
def test_bad_arguments(convert, arguments, message):
    with pytest.raises(st.InputError, match=message):
        convert(*arguments)
