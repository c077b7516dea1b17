"""Pruned float16 weights in SR-BCRS tiles on tensor cores, beside cuSPARSE and the dense product.

Options are passed on to the command. Without a GPU, add `--target cuda-sim`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench spmm --generate pruned --format srbcrs --dtype float16 --target cuda"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
