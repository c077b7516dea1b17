"""Builds and runs a tiny product for the target that it is given. `doctor` starts it."""

import sys

import numpy as np
import scipy.sparse

from sparsetir.errors import SparseTIRError
from sparsetir.ops import SpMM
from sparsetir.runtime.cuda import require_torch


def is_right(target: str) -> bool:
    matrix = scipy.sparse.csr_array([[0, 2, 3], [0, 0, 0], [5, 0, -7]], dtype=np.float32)
    dense = np.arange(24, dtype=np.float32).reshape(3, 8)
    plan = SpMM(matrix, 8, target=target)
    result = plan(require_torch().tensor(dense).cuda()).cpu() if target == "cuda" else plan(dense)
    return np.array_equal(result, matrix @ dense)


if __name__ == "__main__":
    try:
        sys.exit(0 if is_right(sys.argv[1]) else "the result is wrong")
    except SparseTIRError as error:
        sys.exit(" ".join(str(error).split()))
