"""A submanifold 3x3x3 convolution and its neighbour map, beside planned torch and spconv.

Files and options are passed on to the command, such as `--target cuda --dtype float16`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench conv"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
