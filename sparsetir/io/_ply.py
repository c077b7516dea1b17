"""Reads the vertices of a PLY file.

No permissively licensed library serves. trimesh, meshio and pyminiply round text to float32;
trimesh refuses a binary mesh of triangles and quads, and meshio hangs on a cut header.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._structure import check_count
from sparsetir.io._table.reader import Column, Table
from sparsetir.io._text import Lines, chunks_of, lines_of, parse_integer

_HEADER_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|\Z)", re.IGNORECASE)
_FORMATS = ("ascii", "binary_little_endian", "binary_big_endian")
_INTEGERS = {
    **{"char": "i1", "short": "i2", "int": "i4", "uchar": "u1", "ushort": "u2", "uint": "u4"},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_TYPES = _INTEGERS | {"float": "f4", "double": "f8", "float32": "f4", "float64": "f8"}


class _Element(NamedTuple):
    name: str
    size: int
    # The type of each property; for a list, the type of its length.
    types: dict[str, np.dtype]
    # For each list, the bytes in one of its items.
    lists: dict[str, int]


def read_ply(stream: BinaryIO) -> np.ndarray:
    """The vertices, as records with a field for each property."""
    layout, elements, line = _read_header(lines_of(stream))
    names = [element.name for element in elements]
    if names.count("vertex") != 1:
        raise FileFault(f"expected one element named vertex among {quote(', '.join(names))}")
    at = names.index("vertex")
    if elements[at].lists or not elements[at].types:
        raise FileFault("the vertices must have properties, and none of them a list")
    if layout == "ascii":
        return _read_text(stream, elements, at, line)
    stream.seek(0)
    body = _HEADER_END.split(stream.read(), maxsplit=1)[-1]
    return _read_binary(body, elements, at, "big" if "big" in layout else "little")


def _read_header(lines: Iterator[Lines]) -> tuple[str, list[_Element], int]:
    layout = None
    elements: list[_Element] = []
    for line, text in lines:
        match text.lower().split():
            case ["ply"] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, "1.0" | "1"] if name in _FORMATS and layout is None:
                layout = name
            case ["element", name, size] if size.isdigit():
                elements.append(_Element(name, parse_integer(size, "count", line), {}, {}))
            case ["property", *_, name] if elements and name in elements[-1].types:
                raise FileFault(f"the property {quote(name)} is declared twice", line)
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].types[name] = np.dtype(_TYPES[kind])
            case ["property", "list", kind, item, name] if (
                elements and kind in _INTEGERS and item in _TYPES
            ):
                elements[-1].types[name] = np.dtype(_TYPES[kind])
                elements[-1].lists[name] = np.dtype(_TYPES[item]).itemsize
            case ["end_header"]:
                if layout is None:
                    raise FileFault("the header has no format line")
                return layout, elements, line
            case _ if next(lines, None):
                raise FileFault(f"{quote(text)} is not valid here in a PLY header", line)
    raise FileFault("the file is cut short: the header has no end_header")


def _read_text(stream: BinaryIO, elements: list[_Element], at: int, after: int) -> np.ndarray:
    lines = [text for _, chunk in chunks_of(stream, after) for text in chunk.split("\n")]
    filled = [index for index, text in enumerate(lines) if text.strip()]
    declared = sum(element.size for element in elements)
    check_count(len(filled), declared, lambda record: after + 1 + (filled or [-1])[record])
    if filled:  # A cut inside the last line leaves the number of lines right.
        last = [element for element in elements if element.size][-1]
        words, expected, line = lines[filled[-1]].split(), 0, after + 1 + filled[-1]
        for name in last.types:
            is_length = name in last.lists and expected < len(words)
            expected += 1 + (parse_integer(words[expected], "length", line) if is_length else 0)
        if len(words) < expected:
            raise FileFault(f"the file is cut short inside the last {quote(last.name)}", line)
    first = sum(element.size for element in elements[:at])
    start, stop = ([*filled, len(lines)][index] for index in (first, first + elements[at].size))
    # Writers declare float and then print survey coordinates that float32 would round.
    columns = [Column(name, index, np.float64) for index, name in enumerate(elements[at].types)]
    return Table(columns, len(columns)).read([(after + 1 + start, "\n".join(lines[start:stop]))])


def _read_binary(
    body: bytes, elements: list[_Element], at: int, order: Literal["little", "big"]
) -> np.ndarray:
    starts = [0]
    for element in elements:
        starts.append(_end_of(element, body, starts[-1], order))
        if starts[-1] > len(body):
            cause = f"its {len(body):,} bytes of records end within those of {quote(element.name)}"
            raise FileFault(f"the file is cut short: {cause}")
    # A line ending after the faces is harmless; after the vertices, it may have shifted them.
    has_faces = any(element.lists and element.size for element in elements[at:])
    if starts[-1] < len(body) and not (has_faces and body[starts[-1] :] in (b"\n", b"\r\n")):
        cause = f"the header declares {starts[-1]:,} bytes of records, but {len(body):,} follow"
        raise FileFault(cause)
    record = np.dtype(list(elements[at].types.items())).newbyteorder(order)
    return np.frombuffer(body, record, elements[at].size, starts[at])


def _end_of(element: _Element, body: bytes, start: int, order: Literal["little", "big"]) -> int:
    """Where an element's records end, which is past the body if that is cut short."""
    sizes = [(kind.itemsize, element.lists.get(name)) for name, kind in element.types.items()]
    end = start
    for record in range(element.size):
        length_bytes: list[int] = []
        for size, item_size in sizes:
            if item_size:
                length_bytes += range(end - start, end - start + size)
                end += item_size * int.from_bytes(body[end : end + size], order)
            end += size
        # Nearly always, every face has as many corners as the first.
        if record == 0 and start + (total := element.size * (end - start)) <= len(body):
            records = np.frombuffer(body, np.uint8, total, start).reshape(-1, end - start or 1)
            if (records[:, length_bytes] == records[:1, length_bytes]).all():
                return start + total
        if end > len(body) or not element.lists:
            return start + element.size * (end - start)
    return end
