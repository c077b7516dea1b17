"""SpMM on a power-law graph, beside SciPy and torch, or on a GPU beside cuSPARSE.

Files and options are passed on to the command, such as `--target cuda`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench spmm"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
