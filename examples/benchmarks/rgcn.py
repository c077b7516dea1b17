"""A relational graph convolution, beside planned torch and PyG.

Files and options are passed on to the command, such as `--target cuda --dtype float16`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench rgcn"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
