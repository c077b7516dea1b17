"""Reads the vertices of a PLY file."""

import codecs
import re
from dataclasses import dataclass, field
from io import BytesIO
from typing import BinaryIO, Literal

import numpy as np

from sparsetir.io._fault import FileFault, quote
from sparsetir.io._text import TextReader, encoding_of, parse_integer

_MAGIC = re.compile(r"\s*ply[ \t]*[\r\n]", re.IGNORECASE)
_HEADER_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|\Z)", re.IGNORECASE)
_ByteOrder = Literal["=", "<", ">"]
_BYTE_ORDERS: dict[str, _ByteOrder] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
_TYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "uchar": "u1", "ushort": "u2", "uint": "u4"},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"float": "f4", "double": "f8", "float32": "f4", "float64": "f8"},
}


@dataclass
class _Element:
    name: str
    count: int
    # The type of each property; for a list, the type of its length.
    types: dict[str, str] = field(default_factory=dict)
    # For each list, the bytes in one of its items.
    lists: dict[str, int] = field(default_factory=dict)

    @property
    def record(self) -> np.dtype:
        return np.dtype(list(self.types.items()))


def is_ply(head: bytes) -> bool:
    return bool(_MAGIC.match(head.decode(encoding_of(head), errors="replace")))


def read_ply(stream: BinaryIO) -> np.ndarray:
    """The vertices, as records with a field for each property."""
    content = stream.read().removeprefix(codecs.BOM_UTF8)
    if encoding_of(content) == "utf-16":
        content = content.decode("utf-16", errors="replace").encode()
    end = _HEADER_END.search(content)
    if end is None:
        raise FileFault("the file is cut short: the header has no end_header")
    header, body = content[: end.end()].splitlines(), content[end.end() :]
    layout, elements = _parse_header(header)
    names = [element.name for element in elements]
    if names.count("vertex") != 1:
        raise FileFault(f"expected one element named vertex among {quote(', '.join(names))}")
    at = names.index("vertex")
    if elements[at].lists or not elements[at].types:
        raise FileFault("the vertices must have properties, and none of them a list")
    if layout == "ascii":
        return _read_text(body, elements, at, len(header))
    return _read_binary(body, elements, at, _BYTE_ORDERS[layout])


def _parse_header(lines: list[bytes]) -> tuple[str, list[_Element]]:
    layout = None
    elements: list[_Element] = []
    for line, raw in enumerate(lines, 1):
        text = raw.decode(errors="replace")
        match text.lower().split():
            case [] | ["ply" | "end_header"] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, "1.0" | "1"] if name in _BYTE_ORDERS and layout is None:
                layout = name
            case ["element", name, count] if not count.startswith("-"):
                elements.append(_Element(name, parse_integer(count, "count", line)))
            case ["property", "list", kind, *item, name] | ["property", kind, *item, name] if (
                elements and _is_property(kind, item, is_list=text.lower().split()[1] == "list")
            ):
                if name in elements[-1].types:
                    raise FileFault(f"the property {quote(name)} is declared twice", line)
                elements[-1].types[name] = _TYPES[kind]
                if item:
                    elements[-1].lists[name] = np.dtype(_TYPES[item[0]]).itemsize
            case _:
                raise FileFault(f"{quote(text)} is not valid here in a PLY header", line)
    if layout is None:
        raise FileFault("the header has no format line")
    return layout, elements


def _is_property(kind: str, item: list[str], is_list: bool) -> bool:
    if not {kind, *item} <= _TYPES.keys() or len(item) != is_list:
        return False
    return not is_list or np.dtype(_TYPES[kind]).kind in "iu"


def _check_last_record(text: bytes, element: _Element, line: int) -> None:
    """A cut inside the last line leaves the number of lines right."""
    words, expected = text.decode(errors="replace").split(), 0
    for name in element.types:
        if name in element.lists and expected < len(words):
            expected += parse_integer(words[expected], "list's length", line)
        expected += 1
    if len(words) < expected:
        raise FileFault(f"the file is cut short inside the last {quote(element.name)}", line)


def _read_text(body: bytes, elements: list[_Element], at: int, header_lines: int) -> np.ndarray:
    lines, vertices = body.splitlines(), elements[at]
    filled = [index for index, text in enumerate(lines) if text.strip()]
    declared = sum(element.count for element in elements)
    if len(filled) < declared:
        raise FileFault(
            f"the file is cut short: the header declares {declared:,} records, "
            f"but it ends after {len(filled):,}",
            header_lines + len(lines),
        )
    if len(filled) > declared:
        raise FileFault(
            f"more records follow the {declared:,} that the header declares",
            header_lines + filled[declared] + 1,
        )
    if filled:
        last = [element for element in elements if element.count][-1]
        _check_last_record(lines[filled[-1]], last, header_lines + filled[-1] + 1)
    if vertices.count == 0:
        return np.empty(0, vertices.record)
    first = sum(element.count for element in elements[:at])
    start, stop = filled[first], filled[first + vertices.count - 1] + 1
    with TextReader(BytesIO(b"\n".join(lines[start:stop]))) as text:
        text.line = header_lines + start
        table = text.read_table(np.dtype([(name, "f8") for name in vertices.types]), vertices.count)
    # Writers declare float and then print survey coordinates that float32 would round.
    return table.records


def _read_binary(
    body: bytes, elements: list[_Element], at: int, byte_order: _ByteOrder
) -> np.ndarray:
    starts = [0]
    for element in elements:
        starts.append(_end_of(element, body, starts[-1], byte_order))
        if starts[-1] > len(body):
            raise FileFault(
                f"the file is cut short: its {len(body):,} bytes of records end within the "
                f"{element.count:,} of {quote(element.name)}"
            )
    # A line ending after the faces is harmless; after the vertices, it may have shifted them.
    has_faces = any(element.lists and element.count for element in elements[at:])
    if starts[-1] < len(body) and not (has_faces and body[starts[-1] :] in (b"\n", b"\r\n")):
        raise FileFault(
            f"the header declares {starts[-1]:,} bytes of records, but {len(body):,} follow"
        )
    record = elements[at].record.newbyteorder(byte_order)
    return np.frombuffer(body, record, elements[at].count, starts[at])


def _end_of(element: _Element, body: bytes, start: int, byte_order: _ByteOrder) -> int:
    """Where an element's records end, which is past the body if that is cut short."""
    least_end = start + element.count * element.record.itemsize
    if least_end > len(body) or not (element.lists and element.count):
        return least_end
    sizes = [
        (np.dtype(kind).itemsize, element.lists.get(name)) for name, kind in element.types.items()
    ]
    order: Literal["little", "big"] = "little" if byte_order == "<" else "big"

    def walk(position: int, length_bytes: list[int]) -> int:
        for size, item_size in sizes:
            if item_size:
                length_bytes += range(position, position + size)
                position += item_size * int.from_bytes(body[position : position + size], order)
            position += size
        return position

    # Nearly always, every face has as many corners as the first.
    length_bytes: list[int] = []
    step = walk(start, length_bytes) - start
    if (end := start + element.count * step) <= len(body):
        records = np.frombuffer(body, np.uint8, end - start, start).reshape(-1, step)
        lengths = records[:, np.array(length_bytes) - start]
        if (lengths == lengths[0]).all():
            return end
    end = start
    for _ in range(element.count):
        if (end := walk(end, [])) > len(body):
            break
    return end
