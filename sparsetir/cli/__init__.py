"""The `sparsetir` command. A subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence

from sparsetir import __version__
from sparsetir.cli import _bench, _doctor, _show
from sparsetir.errors import SparseTIRError

_EXIT_ERROR = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except SparseTIRError as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory. {error}")
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    return status


def _fail(message: str) -> int:
    print("sparsetir: error:", *filter(None, map(str.strip, message.splitlines())), file=sys.stderr)
    return _EXIT_ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparsetir", description="A sparse tensor compiler on stock Apache TVM."
    )
    parser.add_argument("--version", action="version", version=f"sparsetir {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _bench, _show, _doctor:
        command.add_command(commands)
    return parser
