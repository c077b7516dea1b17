"""Splits a function into what is annotated ``preprocess`` and the rest."""

from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Realize, Stmt
from sparsetir.ir.program import Program, Stage
from sparsetir.transform.regions import with_inferred_regions

PREPROCESS_KEY = "preprocess"


def extract_preprocess(program: Program) -> Program:
    program.require("ExtractPreprocess", Stage.I, Stage.II)
    return _half(program, keep_preprocess=True)


def remove_preprocess(program: Program) -> Program:
    program.require("RemovePreprocess", Stage.I, Stage.II)
    return _half(program, keep_preprocess=False)


def _half(program: Program, keep_preprocess: bool) -> Program:
    kept, other = (
        _Filter(keep, program.stage).visit(program.body)
        for keep in (keep_preprocess, not keep_preprocess)
    )
    used, used_by_other = rewrite.used_vars(kept), rewrite.used_vars(other)
    crossing = [buffer for buffer in program.allocs if buffer in used and buffer in used_by_other]
    # A parameter lives in global memory, whatever scope the temporary had.
    params = {
        buffer: nodes.new_buffer(buffer.name, nodes.shape_of(buffer), nodes.dtype_of(buffer))
        for buffer in crossing
    }
    # Calls check the domain of a parameter, which an output does not yet meet.
    outputs = {buffer.name for buffer in rewrite.written_buffers(kept) if buffer in params}
    taken = program.names()
    handles = {b.name: nodes.fresh_name(f"{b.name}_handle", taken) for b in crossing}
    program = program.update(
        handles={**program.handles, **handles},
        params=(*program.params, *crossing),
        allocs=tuple(b for b in program.allocs if b in used and b not in params),
        body=kept,
        domains={name: ends for name, ends in program.domains.items() if name not in outputs},
    )
    return program.with_buffers(params)


class _Filter(rewrite.Rewriter):
    def __init__(self, keep_preprocess: bool, stage: Stage) -> None:
        self.keep_preprocess, self.stage = keep_preprocess, stage

    def visit(self, node: Any) -> Any:
        if not isinstance(node, Stmt) or isinstance(node, tirx.Bind | tirx.AllocBuffer):
            return node
        if _is_preprocess(node):
            return node if self.keep_preprocess else nodes.nothing()
        if not rewrite.path_to(node, _is_preprocess):
            return nodes.nothing() if self.keep_preprocess else node
        rest = self.rebuild(node)
        if isinstance(rest, nodes.Block):
            return with_inferred_regions(rest) if self.stage == Stage.II else rest
        has_effect = rewrite.written_buffers(rest) or rewrite.find(rest, nodes.Call)
        return rest if has_effect else nodes.nothing()


def _is_preprocess(stmt: Stmt) -> bool:
    return isinstance(stmt, Realize) and nodes.flag(stmt.block.annotations, PREPROCESS_KEY)
