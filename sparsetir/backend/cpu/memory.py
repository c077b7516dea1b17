"""Sizes the temporaries inside loops."""

from tvm import tirx

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Stmt
from sparsetir._tvm.prover import Facts
from sparsetir.analysis.accesses import accesses, facts_inside
from sparsetir.backend.loops.compaction import Compaction


def compact_temporaries(stmt: Stmt, facts: Facts = Facts()) -> Stmt:  # noqa: B008
    stmt = rewrite.map_substatements(
        stmt, lambda child: compact_temporaries(child, facts_inside(stmt, child, facts))
    )
    for alloc in stmt.seq if isinstance(stmt, tirx.SeqStmt) else ():
        if isinstance(alloc, tirx.AllocBuffer):
            uses = accesses(stmt, facts, {alloc.buffer})
            scope = nodes.scope_of(alloc.buffer)
            _, stmt = Compaction(alloc.buffer, uses, stmt).apply(stmt, scope)
    return stmt
