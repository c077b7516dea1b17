"""Turns vectorized loops into aligned accesses of up to 128 bits."""

from tvm import tirx

from sparsetir._tvm import nodes, prover, rewrite
from sparsetir._tvm.nodes import Expr, Stmt, Var
from sparsetir.backend.loops.function import LoopFunction
from sparsetir.backend.loops.vectors import NotVectorizable, scalar_rest, split_guard, vector_run

_WIDEST_BYTES = 16
_MOST_UNROLLED = 64


def vectorize(body: Stmt, function: LoopFunction) -> Stmt:
    def lower(loop: Stmt) -> Stmt:
        if loop.kind not in (nodes.VECTORIZED, nodes.UNROLLED):
            return loop
        count = nodes.as_int(loop.extent)
        if count is None or (loop.kind == nodes.VECTORIZED and count > _MOST_UNROLLED):
            return nodes.with_kind(loop, nodes.SERIAL)
        for lanes in _widths(loop, count) if loop.kind == nodes.VECTORIZED else ():
            try:
                return _in_vectors(loop, lanes, function)
            except NotVectorizable:
                continue
        return nodes.with_kind(loop, nodes.UNROLLED)

    return rewrite.transform(body, tirx.For, lower)


def _widths(loop: Stmt, count: int) -> list[int]:
    values = [
        node
        for node in rewrite.walk(loop.body)
        if isinstance(node, tirx.Cast) and not nodes.is_integer(node)
    ]
    values += [node.buffer for node in rewrite.find(loop.body, tirx.BufferStore)]
    values += [
        node for node in rewrite.find(loop.body, nodes.Load) if rewrite.uses(node, [loop.loop_var])
    ]
    sizes = {nodes.itemsize(nodes.dtype_of(value)) for value in values}
    is_plain = all(nodes.dtype_of(value) in _VECTOR_TYPES for value in values)
    return [
        n
        for n in (8, 4, 2)
        if is_plain and count % n == 0 and n * max(sizes, default=1) <= _WIDEST_BYTES
    ]


_VECTOR_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "uint32", "int64")


def _in_vectors(loop: Stmt, lanes: int, function: LoopFunction) -> Stmt:
    tests, plain = split_guard(loop)
    count = int(loop.extent) // lanes
    run = Var(loop.loop_var.name, loop.loop_var.ty)
    body, runs = vector_run(plain, run * lanes if count > 1 else loop.min, lanes, frozenset())

    def aligned(ramp: Expr) -> Expr:
        return tirx.Ramp(_as_multiple(ramp.base, lanes, function, tests), ramp.stride, lanes)

    body = rewrite.transform(body, tirx.Ramp, aligned)
    for buffer, _ in runs:
        needed = lanes * nodes.itemsize(nodes.dtype_of(buffer))
        function.alignments[buffer.name] = max(needed, function.alignments.get(buffer.name, 1))
    vectors = nodes.loop(run, count, body, nodes.UNROLLED) if count > 1 else body
    return nodes.guarded(tests, vectors, scalar_rest(loop, loop.min, nodes.UNROLLED))


def _as_multiple(offset: Expr, lanes: int, function: LoopFunction, tests: list[Expr]) -> Expr:
    """``offset``, in a form that shows it to be a multiple of ``lanes`` once ``tests`` hold."""
    terms = prover.terms(offset)
    if all(scale % lanes == 0 for scale, _ in terms):
        return offset
    total = nodes.integer(0, nodes.dtype_of(offset))
    for scale, factors in terms:
        parts = [nodes.cast(factor, nodes.dtype_of(offset)) for factor in factors]
        if scale % lanes:
            sizes = [k for k, factor in enumerate(factors) if function.is_size(factor)]
            if not sizes:
                raise NotVectorizable
            test = (factors[sizes[-1]] % lanes).equal(0)
            tests += [] if any(nodes.same(test, known) for known in tests) else [test]
            parts[sizes[-1]] = parts[sizes[-1]] // lanes * lanes
        total += nodes.product(parts) * scale
    return total
