"""Infers the regions that blocks read and write."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Block, Expr, Load, Realize, Stmt, Var

Span = tuple[Expr, Expr]


def with_inferred_regions(block: Block) -> Block:
    """``block`` with its reads as printed, left to right, and its writes.

    A reduction's own output is left out of the reads. Another updated buffer comes last.
    """
    inner = _Inner(block)
    reads: dict[Var, list[Span]] = {}
    writes: dict[Var, list[Span]] = {}
    for buffer, spans, is_write in _accesses([block.body, *nodes.statements(block.init)]):
        if buffer not in inner.buffers:
            table = writes if is_write else reads
            relaxed = list(map(inner.relax, spans, nodes.shape_of(buffer)))
            known = table.get(buffer, relaxed)
            table[buffer] = list(map(_union, known, relaxed, nodes.shape_of(buffer)))
    initialised = rewrite.written_buffers(nodes.statements(block.init))
    for buffer in writes:
        if (spans_read := reads.pop(buffer, None)) is not None and buffer not in initialised:
            reads[buffer] = spans_read
    return nodes.with_block(
        block,
        reads=[nodes.region(buffer, spans) for buffer, spans in reads.items()],
        writes=[nodes.region(buffer, spans) for buffer, spans in writes.items()],
    )


def _accesses(roots: list[Any]) -> Iterator[tuple[Var, list[Span], bool]]:
    for node in roots:
        if isinstance(node, Block):
            for regions, is_write in ((node.reads, False), (node.writes, True)):
                for region in regions:
                    yield region.source, [(r.min, r.extent) for r in region.region], is_write
            continue
        if isinstance(node, Load):
            yield node.source, _points(node.indices), False
        elif isinstance(node, tirx.BufferStore):
            yield node.buffer, _points(node.indices), True
            yield from _accesses([node.value, *node.indices])
            continue
        yield from _accesses(rewrite.children(node))


def _points(indices: Any) -> list[Span]:
    return [(index, nodes.integer(1)) for index in indices]


class _Inner:
    """What a block defines, and so cannot appear in its signature."""

    def __init__(self, block: Block) -> None:
        self.buffers: set[Var] = set()
        self.opaque: set[Var] = set(rewrite.written_buffers(block))
        self.extents: dict[Var, Expr] = {}
        for node in rewrite.find(block, Stmt):
            self._note(node)
        self.opaque |= self.buffers

    def _note(self, node: Stmt) -> None:
        match node:
            case Block():
                self.buffers |= {*node.alloc_buffers, *(m.buffer for m in node.match_buffers)}
            case tirx.AllocBuffer():
                self.buffers.add(node.buffer)
            case tirx.Bind():
                self.opaque.add(node.var)
            case tirx.For():
                self._range(node.loop_var, node.min, node.extent)
            case Realize():
                for iter_var in node.block.iter_vars:
                    self._range(iter_var.var, iter_var.dom.min, iter_var.dom.extent)

    def _range(self, var: Var, start: Expr, extent: Expr) -> None:
        if nodes.as_int(start) == 0 and not rewrite.uses(extent, {*self.opaque, *self.extents}):
            self.extents[var] = extent
        else:
            self.opaque.add(var)

    def relax(self, span: Span, size: Expr) -> Span:
        start, extent = span
        whole = (nodes.integer(0), size)
        if rewrite.uses(span, self.opaque) or rewrite.uses(extent, self.extents):
            return whole
        if not rewrite.uses(start, self.extents):
            return span
        if any(rewrite.uses(load, self.extents) for load in rewrite.find(start, Load)):
            return whole
        ranges = {var: self.extents[var] for var in rewrite.used_vars(start) if var in self.extents}
        covered = prover.relax(start, ranges)
        return whole if covered is None else (covered[0], prover.simplify(covered[1] + extent - 1))


def _union(a: Span, b: Span, size: Expr) -> Span:
    if nodes.same_indices(a, b):
        return a
    shift, m, n = (nodes.as_int(prover.simplify(x)) for x in (b[0] - a[0], a[1], b[1]))
    if shift is None or m is None or n is None:
        return (nodes.integer(0), size)
    return (a[0] if shift >= 0 else b[0], nodes.integer(max(m, shift + n) - min(0, shift)))
