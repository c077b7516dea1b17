"""Makes `python -m sparsetir` the `sparsetir` command."""

import sys

from sparsetir.cli import main

if __name__ == "__main__":
    sys.exit(main())
