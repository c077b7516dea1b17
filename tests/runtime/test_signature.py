import json

import pytest

from sparsetir import InputError, ProgramError
from sparsetir.ir.program import decode
from sparsetir.ir.signature import free_sizes, signature_of
from sparsetir.runtime import sizes
from sparsetir.runtime.signature import Signature
from sparsetir.script import tir as T
from sparsetir.transform import lower_sparse_buffer, lower_sparse_iter
from tests.runtime.fakes import add_func, spmm_func


def test_every_stage_has_the_same_signature():
    first = spmm_func()
    second = lower_sparse_iter(first)
    third = lower_sparse_buffer(second)
    assert signature_of(decode(first)) == signature_of(decode(second))
    assert signature_of(decode(first)) == signature_of(decode(third))


def test_json_gives_back_an_equal_signature():
    program = decode(add_func())
    limits = [(T.max(free_sizes(program)[0] // 3, 1), 9, "too many")]
    for signature in (
        signature_of(program, program.params[:1], {"X": 16}, limits=limits),
        signature_of(decode(spmm_func()), distinct=["Nbr"]),
    ):
        again = Signature.from_json(signature.to_json())
        assert again == signature and hash(again) == hash(signature)


def test_json_of_another_version_or_damaged_is_refused():
    text = signature_of(decode(add_func())).to_json()
    with pytest.raises(InputError, match="has version 99"):
        Signature.from_json(json.dumps(json.loads(text) | {"version": 99}))
    for damaged in (text[:-9], "[]", text.replace("Buffer", "Other")):
        with pytest.raises(InputError, match="damaged"):
            Signature.from_json(damaged)


def test_a_buffer_whose_pointer_escapes_counts_as_written():
    @T.prim_func
    def extern(A: T.Buffer((1,)), B: T.Buffer((1,)), C: T.Buffer((1,))):
        T.evaluate(T.call_extern("int32", "f", A[0], B.access_ptr("w"), C.data))

    assert [param.written for param in signature_of(decode(extern)).params] == [False, True, True]


def test_parameters_that_calls_could_not_check_are_refused():
    @T.prim_func
    def bare(h: T.handle):
        T.evaluate(T.call_extern("int32", "f", h))

    @T.prim_func
    def strided(a: T.handle):
        A = T.match_buffer(a, (4, 4), strides=(8, 1))
        A[3, 3] = 0.0

    with pytest.raises(ProgramError, match="handle h is used"):
        signature_of(decode(bare))
    with pytest.raises(ProgramError, match="A declares strides"):
        signature_of(decode(strided))


@pytest.mark.parametrize(
    ("size", "target", "expected"),
    [
        (("+", ("*", "n", "k"), 1), 13, [4]),
        (("+", ("*", "n", "k"), 1), 12, []),
        (("+", "n", 1), 0, []),
        (("*", "n", "n"), 10**12, [10**6]),
        (("*", "n", "n"), 0, [0]),
        (("*", "n", 0), 0, None),
        (("//", ("+", "n", 3), 4), 2, None),
        (("%", "n", 4), 1, None),
        (("max", "n", 1), 1, None),
        (("max", "n", 1), 5, [5]),
    ],
)
def test_a_size_is_solved_only_where_one_value_fits(size, target, expected):
    assert sizes.solve(size, "n", target, {"k": 3}) == expected


def test_a_division_by_zero_names_the_size():
    with pytest.raises(InputError, match=r"\(n \+ 1\) // k has no value with n = 4, k = 0"):
        sizes.evaluate(("//", ("+", "n", 1), "k"), {"n": 4, "k": 0})
