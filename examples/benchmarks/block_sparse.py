"""SpMM over 32 x 32 blocks, beside torch's CSR, BSR and dense products.

Options are passed on to the command, such as `--target cuda --dtype float16`.
"""

import sys

from sparsetir.cli import main

COMMAND = "bench spmm --generate blocks --format bsr"

if __name__ == "__main__":
    sys.exit(main([*COMMAND.split(), *sys.argv[1:]]))
