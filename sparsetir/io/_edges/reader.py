"""Reads the edges: a chunk at a time through NumPy, and by line where that cannot tell."""

import re
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import scipy.sparse

from sparsetir.io._edges.decimals import Decimals
from sparsetir.io._edges.dialect import SPACES, filled, without_comments
from sparsetir.io._edges.layout import Layout, read_layout
from sparsetir.io._edges.options import EdgeOptions
from sparsetir.io._fault import FileFault, quote
from sparsetir.io._limits import MAX_DIMENSION, check_size
from sparsetir.io._structure import csr_from_coordinates
from sparsetir.io._text import TextReader, load_records

_FIELDS = [("source", np.int32), ("target", np.int32), ("weight", np.float64)]
# Stands for a character that must keep NumPy from reading its field as a number.
_SPOILER = "x"


def read_edge_list(stream: BinaryIO, options: EdgeOptions) -> scipy.sparse.csr_array:
    with TextReader(stream) as reader:
        layout = read_layout(reader, options)
        decimals = Decimals(options.decimal, layout.dialect.separator)
        chunks = [_parse_by_line(layout.first_edges, layout, decimals)]
        count = len(chunks[0])
        while text := reader.next_chunk():
            first_line = reader.line + 1
            reader.line += text.count("\n") + (not text.endswith("\n"))
            text = without_comments(text)
            edges = None if decimals.may_settle(text) else _parse_at_once(text, layout, decimals)
            if edges is None:
                edges = _parse_by_line(enumerate(text.split("\n"), first_line), layout, decimals)
            chunks.append(edges)
            count += len(edges)
            check_size(0, 0, count, reader.line)
    decimals.check_settled()
    if count < layout.declared_edges:
        raise FileFault(
            f"the file is cut short: it declares {layout.declared_edges} edges, "
            f"but ends after {count}",
            reader.line,
        )
    edges = np.concatenate(chunks)
    chunks.clear()
    if not layout.has_header and options.skip_lines is None:
        _check_first_edge_is_no_size(edges, layout)
    nodes = int(max(edges["source"].max(), edges["target"].max())) + 1
    check_size(nodes, nodes, count)
    weights = edges["weight"] if len(layout.columns) == 3 else np.ones(count)
    return csr_from_coordinates(weights, edges["source"], edges["target"], (nodes, nodes))


def _check_first_edge_is_no_size(edges: np.ndarray, layout: Layout) -> None:
    """Many files start with 'nodes edges' or 'rows columns entries'."""
    *extents, count = edges[0].tolist()
    rest, (line, text) = edges[1:], layout.first_edges[0]
    if count == len(rest) > 0 and (
        rest["source"].max() <= extents[0] and rest["target"].max() <= extents[-1]
    ):
        raise FileFault(
            f"{quote(text)} is ambiguous: give load_matrix skip_lines={line} if it holds the "
            "graph's sizes, or skip_lines=0 if it is an edge",
            line,
        )


def _parse_by_line(
    lines: Iterable[tuple[int, str]], layout: Layout, decimals: Decimals
) -> np.ndarray:
    """The edges, or the first fault with its line."""
    edges = []
    for line, text in lines:
        fields = layout.dialect.split(text, line)
        if not any(fields):
            continue
        if len(fields) != layout.width and not filled(fields) <= layout.width < len(fields):
            raise FileFault(f"expected {layout.width} fields, found {quote(text)}", line)
        source, target, *weight = (fields[at] for at in layout.columns)
        edges.append(
            (
                _parse_node(source, "source", line, decimals),
                _parse_node(target, "target", line, decimals),
                *(decimals.parse(word, "weight", line) for word in weight),
            )
        )
    return np.array(edges, _FIELDS[: len(layout.columns)])


def _parse_node(word: str, name: str, line: int, decimals: Decimals) -> int:
    # np.savetxt and spreadsheets write ids as reals.
    is_digits = word.isascii() and word.isdigit()
    node = float(word) if is_digits else decimals.parse(word, name, line)
    if node >= MAX_DIMENSION:
        raise FileFault(
            f"the {name} {quote(word)} is too large: the limit is {MAX_DIMENSION:,} nodes, "
            "and ids are taken as written",
            line,
        )
    if not (node >= 0 and node.is_integer()):
        raise FileFault(f"the {name} {quote(word)} is not a node id, an integer from 0 up", line)
    return int(node)


def _parse_at_once(text: str, layout: Layout, decimals: Decimals) -> np.ndarray | None:
    """None means that the lines need a closer look, not that they are wrong."""
    separator = layout.dialect.separator
    lines = _plain_lines(text, layout, decimals.mark)
    if not lines:
        return None
    fields = _FIELDS[: len(layout.columns)]
    delimiter = None if separator == SPACES else separator
    width = max(layout.width, len(lines[0].split(delimiter)))
    # Unlike usecols, a type for every column makes NumPy count the fields of each line.
    columns: list[tuple[str, type | str]] = [(str(at), "U1") for at in range(width)]
    for id_type in (np.int64, np.float64) if decimals.is_certain else (np.int64,):
        for at, (name, _) in zip(layout.columns, fields, strict=True):
            columns[at] = (name, np.float64 if name == "weight" else id_type)
        if (records := load_records(lines, np.dtype(columns), delimiter)) is not None:
            break
    else:
        return None
    ids = np.stack([records["source"], records["target"]])
    if not ((ids >= 0) & (ids < MAX_DIMENSION) & (ids == np.floor(ids))).all():
        return None
    # A real that overflows becomes Inf.
    if "weight" in dict(fields) and np.isinf(records["weight"]).any():
        return None
    if any((records[str(at)] != "").any() for at in range(layout.width, width)):
        return None
    return records[[name for name, _ in fields]].astype(fields)


def _plain_lines(text: str, layout: Layout, mark: str | None) -> list[str] | None:
    """The lines without quotes, and with `mark` as the only decimal point."""
    separator = layout.dialect.separator
    # NumPy would split a number at these, with which spreadsheets group digits.
    text = text.replace("\xa0", _SPOILER).replace("\u202f", _SPOILER)
    pieces = text.split(layout.dialect.quote_mark)
    if "\0" in text or len(pieces) % 2 == 0:
        return None
    outside, inside = "\0".join(pieces[::2]), "\0".join(pieces[1::2])
    in_field = f"[^{re.escape(separator)} \t\n]"
    if "\n" in inside or re.search(f"\0((?<={in_field}\0)|{in_field})", outside):
        return None
    if mark != ".":
        outside, inside = outside.replace(".", _SPOILER), inside.replace(".", _SPOILER)
    if mark == ",":
        inside = inside.replace(",", ".")
        outside = outside if separator == "," else outside.replace(",", ".")
    if len(pieces) > 1:
        pieces[1::2] = inside.replace(separator, _SPOILER).split("\0")
    pieces[::2] = outside.split("\0")
    # NumPy skips empty lines, but not those that hold separators.
    text = re.sub(f"\n[{re.escape(separator)} \t]+(?=\n)", "", "".join(["\n", *pieces, "\n"]))
    return text.split("\n") if (text := text.strip("\n")) else None
