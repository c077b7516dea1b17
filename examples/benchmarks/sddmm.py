"""SDDMM on a power-law graph, beside torch's sampled_addmm, which on a GPU is cuSPARSE.

Files and options are passed on to the command, such as `--target cuda`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench sddmm"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
