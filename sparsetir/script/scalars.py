"""Mends TVM's text for a block's local buffer of one element.

TVM declares it as a buffer but prints its uses as those of a scalar, which does not parse back.
"""

import ast
from typing import Any


def subscript_scalars(tree: ast.AST) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.With):
            for k, stmt in enumerate(node.body):
                if name := _single_element_buffer(stmt):
                    node.body[k + 1 :] = map(_Subscripts(name).visit, node.body[k + 1 :])


def _single_element_buffer(stmt: Any) -> str | None:
    if not isinstance(stmt, ast.Assign) or not isinstance(call := stmt.value, ast.Call):
        return None
    is_single = (
        getattr(call.func, "attr", "") == "sblock_alloc_buffer"
        and ast.unparse(call.args[0]).endswith(("(1,)", "(1),)"))
        and len(getattr(call.args[0], "elts", ())) == 1
    )
    return ast.unparse(stmt.targets[0]) if is_single else None


class _Subscripts(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self.name = name

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Subscript(node, ast.Constant(0)) if node.id == self.name else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        node.slice = self.visit(node.slice)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return node
