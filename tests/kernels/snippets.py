"""Short kernels written as text, for tests whose answers are worked out by hand."""

import textwrap

import numpy as np

from sparsetir.script import from_source


def source(handles, *parts):
    """A function of ``T.handle`` parameters, and of any others that carry an annotation."""
    names = [name if ":" in name else f"{name}: T.handle" for name in handles.split(", ")]
    body = "\n".join(textwrap.dedent(part).strip("\n") for part in parts)
    return f"@T.prim_func\ndef kernel({', '.join(names)}):\n{textwrap.indent(body, '    ')}\n"


def function(handles, *parts):
    return from_source(source(handles, *parts))


def floats(*values):
    return np.array(values, "float32")


def ints(*values):
    return np.array(values, "int32")
