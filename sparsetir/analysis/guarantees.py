"""What calls guarantee about a flat program's parameters."""

from sparsetir._tvm import nodes, rewrite
from sparsetir._tvm.nodes import Expr, Var
from sparsetir.ir import Axis
from sparsetir.ir.program import Program
from sparsetir.ir.verify import index_arrays


class Guarantees:
    def __init__(self, program: Program) -> None:
        self.indptrs: dict[Var, Axis] = {}
        self.indices: dict[Var, Axis] = {}
        self.domains: dict[Var, tuple[Expr, Expr]] = {}
        sizes = [axis.length for axis in program.axes.values()]
        sizes += [axis.positions for axis in program.axes.values()]
        for buffer in filter(nodes.is_buffer, (*program.params, *program.allocs)):
            sizes += nodes.shape_of(buffer)
            if buffer.name in program.domains:
                self.domains[buffer] = program.domains[buffer.name]
        self.distinct = program.distinct()
        self.sizes = rewrite.used_vars(sizes)
        for axis in program.axes.values():
            for role, handle in index_arrays(axis):
                array = program.param(handle)
                if role == "indptr":
                    self.indptrs[array] = axis
                    self.domains[array] = (nodes.integer(0), axis.nnz)
                else:
                    self.indices[array] = axis
                    self.domains[array] = (nodes.integer(0), axis.length - 1)
