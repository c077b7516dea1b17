import sys

from sparsetir.bench._suite.command import main

if __name__ == "__main__":
    sys.exit(main(None))
