"""Mends TVM's text for a scalar that has become one of a block's buffers.

TVM declares it as a buffer, without its layout, but still prints its uses with no subscript.
"""

import ast
from typing import Any


def subscript_scalars(tree: ast.AST) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.With):
            for k, stmt in enumerate(node.body):
                if _allocates_one_element(stmt):
                    _mend(stmt, node.body[k + 1 :])


def _allocates_one_element(stmt: Any) -> bool:
    return (
        isinstance(stmt, ast.Assign)
        and isinstance(call := stmt.value, ast.Call)
        and getattr(call.func, "attr", "") == "sblock_alloc_buffer"
        and ast.unparse(call.args[0]) == "(1,)"
    )


def _mend(declaration: Any, rest: list[ast.stmt]) -> None:
    subscripts = _Subscripts(declaration.targets[0].id)
    for stmt in rest:
        subscripts.visit(stmt)
    if subscripts.added:
        prefix = ast.unparse(declaration.value.func.value)
        layout = ast.parse(f"{prefix}.TileLayout({prefix}.S[1])", mode="eval").body
        declaration.value.keywords.append(ast.keyword("layout", layout))


class _Subscripts(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self.name, self.added = name, False

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id != self.name:
            return node
        self.added = True
        return ast.Subscript(node, ast.Constant(0))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        node.slice = self.visit(node.slice)
        if not isinstance(node.value, ast.Name):
            node.value = self.visit(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if ast.unparse(node) != f"{self.name}.source":
            return node
        self.added = True
        return node.value
