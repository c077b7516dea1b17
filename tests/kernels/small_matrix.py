"""One small matrix, as CSR and as DCSR, around which a test writes a few lines.

    A = D = [[·, 2, ·, 3],     X = [1, 10, 100, 1000]
             [·, ·, ·, ·],
             [4, 5, ·, ·]]

The outputs are Y by row, Z by column, B by entry and M, a dense matrix. They start as OLD.
"""

from types import SimpleNamespace

import numpy as np

from tests.kernels.snippets import floats, function, ints

OLD = -77

_DECLARATIONS = """
I = T.dense_fixed(3)
J = T.sparse_variable(I, (4, 4), (indptr, indices), sorted={sorted})
Col = T.dense_fixed(4)
O = T.dense_fixed(1)
Row = T.sparse_variable(O, (3, 2), (row_indptr, row_indices))
Entry = T.sparse_variable(Row, (4, 4), (entry_indptr, entry_indices))
A = T.match_sparse_buffer(a, (I, J), default_value={default_value})
D = T.match_sparse_buffer(d, (O, Row, Entry))
X = T.match_sparse_buffer(x, (Col,))
Y = T.match_sparse_buffer(y, (I,))
Z = T.match_sparse_buffer(z, (Col,))
B = T.match_sparse_buffer(b, (I, J))
M = T.match_buffer(m, (3, 4))
"""


def run(executor, body, *, sorted=True, default_value=None, **changes):
    """Runs ``body`` and gives the outputs as lists. ``changes`` replace arrays."""
    inputs = {
        **{"a": floats(2, 3, 4, 5), "d": floats(2, 3, 4, 5), "x": floats(1, 10, 100, 1000)},
        **{"indptr": ints(0, 2, 2, 4), "indices": ints(1, 3, 0, 1)},
        **{"row_indptr": ints(0, 2), "row_indices": ints(0, 2)},
        **{"entry_indptr": ints(0, 2, 4), "entry_indices": ints(1, 3, 0, 1)},
    }
    shapes = {"y": 3, "z": 4, "b": 4, "m": (3, 4)}
    outputs = {name: np.full(shape, OLD, "float32") for name, shape in shapes.items()}
    arguments = inputs | outputs | changes
    declarations = _DECLARATIONS.format(sorted=sorted, default_value=default_value)
    executor(function(", ".join(arguments), declarations, body))(**arguments)
    return SimpleNamespace(**{name: arguments[name].tolist() for name in shapes})
