"""The back ends agree with the interpreter, bit for bit, on kernels that nobody wrote."""

import numpy as np
import pytest
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source
from tests.random_programs import generate

# A build for the simulator costs more than one for the CPU.
RUNS = [(seed, "cpu") for seed in range(40)] + [(seed, "cuda-sim") for seed in range(20)]


@pytest.mark.parametrize(("seed", "target"), RUNS)
def test_back_end_matches_interpreter(seed, target):
    program = generate(seed)
    func = from_source(program.source)
    expected = program.run(st.interpret(func))
    actual = program.run(st.build(func, target=target))
    for name, array in expected.items():
        assert np.abs(array).max(initial=0) < 2**24, "the sums are no longer exact"
        np.testing.assert_array_equal(actual[name], array, err_msg=f"{name} of\n{program.source}")


@pytest.mark.parametrize("seed", range(40, 52))
def test_round_trip(seed):
    coordinates = from_source(generate(seed).source)
    positions = st.lower_sparse_iter(coordinates)
    for func in (coordinates, positions, st.lower_sparse_buffer(positions)):
        assert_structural_equal(from_source(func.script()), func)


def test_the_seeds_reach_every_construct():
    text = "".join(generate(seed).source for seed, target in RUNS if target == "cuda-sim")
    constructs = ["dense_variable", "sparse_fixed", "sparse_variable", "sorted=False", "T.fuse"]
    constructs += ["T.attach", "T.init", "        with T.sp_iter", "Tmp[", "Ids[", "T.min", "if "]
    assert [construct for construct in constructs if construct not in text] == []
