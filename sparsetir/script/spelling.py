"""Keeps unusual names intact in printed text.

TVM prints each byte past ASCII as ``_`` in a variable and as an escape of its own in a string,
and it prints a function's name as it is.
"""

import keyword
import re
from collections.abc import Callable
from typing import Any

from tvm import IRModule, ir

from sparsetir._tvm.identifiers import with_names
from sparsetir._tvm.nodes import fresh_name

_STAND_IN = re.compile(r"Unicode([0-9]+)Character")
_ESCAPES = re.compile(r"\\\\|((?:\\x[89A-F][0-9A-F])+)")


def print_with_unicode(print_stock: Callable[[Any], str], obj: Any) -> str:
    def spelled(var: ir.Var) -> str:
        return "".join(c if c.isascii() else f"Unicode{ord(c)}Character" for c in var.name)

    def decoded(match: re.Match[str]) -> str:
        return bytes.fromhex(match[1].replace("\\x", "")).decode() if match[1] else match[0]

    text = print_stock(obj)
    if "__" in text:
        if isinstance(obj, IRModule):
            functions = {name: with_names(func, spelled) for name, func in obj.functions.items()}
            obj = IRModule(functions, obj.attrs)
        else:
            obj = with_names(obj, spelled)
        text = _STAND_IN.sub(lambda match: chr(int(match[1])), print_stock(obj))
    return _ESCAPES.sub(decoded, text)


def with_function_identifiers(text: str, names: list[str]) -> tuple[str, dict[str, str]]:
    """The text with an identifier after each ``def``, and the names that those replace."""
    replaced, taken = {}, set(names)
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            identifier = fresh_name("f_" + re.sub(r"\W", "_", name, flags=re.ASCII), taken)
            replaced[identifier] = name
            text = text.replace(f"def {name}(", f"def {identifier}(")
    return text, replaced
