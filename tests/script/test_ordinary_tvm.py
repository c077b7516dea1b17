"""Importing sparsetir changes nothing for ordinary TVM programs."""

import subprocess
import sys

from tvm import script
from tvm.ir import assert_structural_equal

from sparsetir.script import from_source

ORDINARY = """
@T.prim_func(s_tir=True)
def total(A: T.Buffer((4, 8), "float32"), Y: T.Buffer((4,), "float32")):
    for i, k in T.grid(4, 8):
        with T.sblock("total"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Y[vi] = 0.0
            Y[vi] += A[vi, vk]
"""

# This process imported sparsetir long ago, so the comparison needs a fresh one.
BEFORE_AND_AFTER = f"""
import tvm
from tvm.script import from_source, tirx

def observe():
    func = from_source({ORDINARY!r})
    module = tvm.IRModule.from_expr(func)
    try:
        from_source({ORDINARY.replace("T.sblock", "T.sp_iter")!r})
    except Exception as error:
        refusal = type(error), str(error)
    return func.script(), repr(func), str(module), str(func.body), refusal, dir(tirx)

before = observe()
from sparsetir.script import from_source as sparse_source
sparse_source("@T.prim_func\\ndef f():\\n    I = T.dense_fixed(3)\\n    T.evaluate(0)").script()
assert observe() == before
"""


def test_parsing_and_printing_are_as_before():
    done = subprocess.run([sys.executable, "-c", BEFORE_AND_AFTER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_our_namespace_parses_an_ordinary_function_as_tvm_does():
    assert_structural_equal(from_source(ORDINARY), script.from_source(ORDINARY))
