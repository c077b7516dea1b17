"""Reads edge lists."""

import re
from functools import cache, partial
from typing import BinaryIO
from unicodedata import normalize

import numpy as np
import scipy.sparse

from sparsetir.io._edge_columns import COLUMNS_HINT, TIME, choose_columns, names_the_ends, plain
from sparsetir.io._fault import FileFault
from sparsetir.io._limits import MAX_DIMENSION, check_size
from sparsetir.io._structure import check_count, csr_from_coordinates, first_true
from sparsetir.io._table.dialect import is_name
from sparsetir.io._table.layout import Layout, refuse_as_ambiguous
from sparsetir.io._table.options import TableOptions
from sparsetir.io._table.reader import Column
from sparsetir.io._text import chunks_of, parse_integer

Graph = tuple[scipy.sparse.csr_array, list[str] | None]

_ROLES = ("source", "target", "weight")
_NAMES_HINT = "; give nodes='names' to number the nodes as they appear"
_SNAP_SIZES = re.compile(r"Nodes:\s*[0-9]+\s+Edges:\s*([0-9]+)", re.IGNORECASE)
_KONECT = re.compile(r"(sym|asym|bip)\s+(\w*(?:weighted|signed)|positive|dynamic)\b")
# Years, dates such as 20240131, and Unix times from 1980 in s, ms, microseconds and ns.
_TIMES = [(1900, 2100), (19e6, 21e6), *((3e8 * 1000**n, 4.2e9 * 1000**n) for n in range(4))]


def read_edge_list(stream: BinaryIO, options: TableOptions, may_have_sizes: bool) -> Graph:
    layout = Layout(stream, options, partial(names_the_ends, wanted=options.columns))
    kind, weighting, (declared, *extents) = _read_comments(layout)
    columns = _columns(layout, options, is_konect=bool(kind))
    edges, weights, names = _read_edges(stream, layout, columns, declared)
    if not (layout.names or kind or names) and options.skip_lines is None:
        # Many files start with "nodes edges" or "rows columns entries".
        (*sizes, count), rest = [*edges[0], weights[0]][: len(columns)], edges[1:]
        is_count = count == len(rest) or (may_have_sizes and sizes[1:] and count > len(rest))
        if len(rest) and is_count and (rest <= sizes).all():
            refuse_as_ambiguous(layout.first, "a line of sizes")
    if columns[2:] and not (options.columns or names_the_ends(layout.names, None)):
        _check_weights_are_no_times(weights, tuple(column.at for column in columns), layout)
    if options.columns and columns[0].at > columns[1].at:
        extents.reverse()
    largest = np.maximum([edges[:, 0].max(), edges[:, 1].max()], 0 if names else extents or 0)
    rows, cols = (largest + 1).tolist()
    shape = (rows, cols) if kind == "bip" and not names else (max(rows, cols),) * 2
    check_size(*shape, len(edges))
    build = partial(csr_from_coordinates, weights, edges[:, 0], edges[:, 1], shape)
    matrix = build()
    # A graph that cannot repeat an edge may have been written both ways already.
    may_repeat = weighting.startswith(("multi", "positive", "dynamic"))
    if kind == "sym" and (may_repeat or (matrix != matrix.T).nnz):
        matrix = build(mirror=1)
    if weighting == "dynamic":  # -1 removes an edge.
        matrix.eliminate_zeros()
    return matrix, names or None


def _read_edges(
    stream: BinaryIO, layout: Layout, columns: list[Column], declared: int
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    table, after = layout.table(columns), layout.first[0] - 1
    ids: dict[str, int] = {}
    # Names that look the same are one, however their accents and spaces are encoded.
    id_of = cache(lambda it: ids.setdefault(" ".join(normalize("NFC", it).split()), len(ids)))
    pairs, weights, count = [], [], 0
    for records in table.read_each(chunks_of(stream, after)):
        pair = np.stack([records["source"], records["target"]], axis=1)
        if pair.dtype == object:
            pair = np.fromiter(map(id_of, pair.flat), np.int64, pair.size).reshape(-1, 2)
        if (at := first_true((pair < 0) | (pair >= MAX_DIMENSION))) is not None:
            cause = f"the {columns[at % 2].name} '{pair.flat[at]}' is not a node id: ids count from"
            cause += f" 0, and the limit is {MAX_DIMENSION:,} nodes{_NAMES_HINT}"
            raise FileFault(cause, table.line_of(count + at // 2, stream, after))
        pairs.append(pair.astype(np.int32))
        weights.append(records["weight"].copy() if columns[2:] else np.ones(len(pair)))
        count += len(pair)
    check_count(min(count, declared), declared, partial(table.line_of, stream=stream, after=after))
    return np.concatenate(pairs), np.concatenate(weights), list(ids)


def _read_comments(layout: Layout) -> tuple[str, str, list[int]]:
    """KONECT's two words, or none; and the edges declared, with KONECT's rows and columns."""
    kind, weighting, sizes = "", "", [0]
    for line, text in layout.comments:
        if konect := _KONECT.match(text):
            kind, weighting = konect.groups()
        elif snap := _SNAP_SIZES.fullmatch(text.strip()):
            sizes = [parse_integer(snap[1], "number of edges", line)]
        elif kind and re.fullmatch(r"([0-9]+\s+){2}[0-9]+\s*", text):
            sizes = [parse_integer(word, "size", line) for word in text.split()]
        check_size(0, 0, sizes[0], line)
    return kind, weighting, sizes


def _columns(layout: Layout, options: TableOptions, is_konect: bool) -> list[Column]:
    # KONECT's fourth column is the time.
    rows = [row[:3] for row in layout.rows] if is_konect and not options.columns else layout.rows
    chosen = choose_columns(layout.names, rows, options.columns, layout.names_line)
    # A few names among numbers are damaged ids.
    has_names = any(2 * sum(is_name(row[at]) for row in rows) > len(rows) for at in chosen[:2])
    kind = object if (options.nodes or ("names" if has_names else "ids")) == "names" else np.int64
    advice = _NAMES_HINT, _NAMES_HINT, "" if layout.names else f"; otherwise {COLUMNS_HINT}"
    return list(map(Column, _ROLES, chosen, (kind, kind, np.float64), advice))


def _check_weights_are_no_times(weights: np.ndarray, chosen: tuple, layout: Layout) -> None:
    low, high = weights.min(), weights.max()
    # Equal round numbers are capacities, and a year has no fraction.
    is_like_times = any(first <= low and high <= last for first, last in _TIMES) and (
        (low < high or low % 1000) and (low > 3e8 or not (weights % 1).any())
    )
    words = layout.comments[-1][1].replace(",", " ").split() if layout.comments else []
    if is_like_times or (len(words) == 3 and re.fullmatch(TIME, plain(words[2]))):
        hint = f"give columns={chosen[:2]} to leave it out, or columns={chosen} if it holds weights"
        raise FileFault(f"the third column may hold times; {hint}", layout.first[0])
