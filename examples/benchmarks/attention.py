"""Sliding-window attention, beside masked scaled_dot_product_attention and FlexAttention.

Files and options are passed on to the command, such as `--target cuda --dtype float16`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench attention"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
