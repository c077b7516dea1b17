import pytest
from tvm.ir import assert_structural_equal

import sparsetir as st
from sparsetir.script import from_source


@pytest.fixture(params=["cpu", "cuda-sim"])
def build(request):
    """Builds what a function's printed text parses to, which must equal the function."""

    def through_text(func):
        parsed = from_source(func.script())
        assert_structural_equal(parsed, func)
        return st.build(parsed, request.param)

    return through_text
