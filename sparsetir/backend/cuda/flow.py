"""What each buffer's content is computed from."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Realize, Stmt, Var


def inputs_of_writes(stmt: Stmt) -> dict[Var, set[Var]]:
    """The variables and buffers in each buffer's stores, and in the control around them."""
    inputs: dict[Var, set[Var]] = {}

    def collect(node: Stmt, control: set[Var]) -> None:
        if isinstance(node, tirx.BufferStore | tirx.Evaluate | Realize):
            for buffer in rewrite.written_buffers(node):
                inputs.setdefault(buffer, set()).update(control, rewrite.used_vars(node))
            return
        own = [child for child in rewrite.children(node) if isinstance(child, nodes.Expr)]
        for child in rewrite.substatements(node):
            collect(child, control | rewrite.used_vars(own))

    collect(stmt, set())
    return inputs
