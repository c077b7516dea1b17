"""Writes a syntax tree as text, with double quotes and wrapped signatures."""

import ast
import io
import tokenize
from typing import Any

_WIDTH = 100


def tidy_text(tree: ast.AST) -> str:
    lines = _double_quoted(ast.unparse(ast.fix_missing_locations(tree))).splitlines()
    tidy: list[str] = []
    for line in lines:
        if line.lstrip().startswith("def ") and len(line) > _WIDTH:
            tidy += _wrap_signature(line)
        elif line or not tidy[-1].startswith("class "):
            tidy.append(line)
    return "\n".join(tidy)


def _double_quoted(text: str) -> str:
    lines = [list(line) for line in text.split("\n")]
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.STRING and token.string[0] == "'" and '"' not in token.string:
            line = lines[token.start[0] - 1]
            line[token.start[1]] = line[token.end[1] - 1] = '"'
    return "\n".join(map("".join, lines))


def _wrap_signature(line: str) -> list[str]:
    indent, source = line[: len(line) - len(line.lstrip())], f"{line.lstrip()} pass"
    func: Any = ast.parse(source).body[0]
    rows = [""]
    for arg in func.args.args:
        text = f"{ast.get_source_segment(source, arg)},"
        if rows[-1] and len(indent) + len(rows[-1]) + len(text) + 4 > _WIDTH:
            rows.append("")
        rows[-1] += f" {text}"
    returns = f" -> {ast.unparse(func.returns)}" if func.returns else ""
    return [
        f"{indent}def {func.name}(",
        *(f"{indent}   {row}" for row in rows),
        f"{indent}){returns}:",
    ]
