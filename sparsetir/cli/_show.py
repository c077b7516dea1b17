"""`sparsetir show`."""

import argparse
import contextlib
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from sparsetir.errors import InputError


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "show",
        help="print a kernel at one stage",
        description="Run a Python file, without its __main__ part, and print one of its kernels.",
    )
    parser.set_defaults(run=_show)
    parser.add_argument(
        "kernel",
        metavar="FILE.py:FUNC",
        help="a kernel, an IRModule, a Schedule, or a function of no arguments that returns one",
    )
    parser.add_argument(
        "--stage",
        choices=["1", "2", "3", "cuda"],
        help="coordinates, positions, flat buffers, or CUDA source (default: the kernel's own)",
    )


def _show(arguments: argparse.Namespace) -> int:
    file, _, name = arguments.kernel.rpartition(":")
    if not file or not name:
        raise InputError(f"expected FILE.py:FUNC, not {arguments.kernel!r}")
    if not os.path.isfile(file):
        raise InputError(f"{file}: there is no such file")
    print(_text(_load(file, name), name, arguments.stage).rstrip())
    return 0


def _load(file: str, name: str) -> Any:
    from tvm import IRModule
    from tvm.tirx import PrimFunc

    from sparsetir.ir.program import only_function
    from sparsetir.schedule import Schedule

    kinds = PrimFunc | IRModule | Schedule
    with _running(file):
        names = runpy.run_path(file)
        found = names.get(name)
        if inspect.isfunction(found):
            found = found()
    if name not in names:
        known = ", ".join(key for key, value in names.items() if isinstance(value, kinds))
        raise InputError(f"{file} defines no {name!r}; its kernels are: {known or 'none'}")
    if not isinstance(found, kinds):
        raise InputError(f"{name} must give a kernel, but gives a {type(found).__name__}")
    return only_function(found.mod if isinstance(found, Schedule) else found, "show")


@contextlib.contextmanager
def _running(file: str) -> Iterator[None]:
    """As under `python FILE`, it can import its neighbours. What it prints goes to stderr."""
    path, argv = sys.path, sys.argv
    sys.path, sys.argv = [os.path.dirname(os.path.abspath(file)), *path], [file]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None
    finally:
        sys.path, sys.argv = path, argv


def _text(func: Any, name: str, stage: str | None) -> str:
    from sparsetir.backend.artifacts import cuda_artifact
    from sparsetir.ir.program import Stage, decode
    from sparsetir.transform import lower_sparse_buffer, lower_sparse_iter

    if stage == "cuda":
        return cuda_artifact(func).source
    own = [Stage.I, Stage.II, Stage.III].index(decode(func).stage) + 1
    wanted = int(stage or own)
    if wanted < own:
        raise InputError(f"{name} is at stage {own} already, so it has no stage {wanted}")
    for lower in [lower_sparse_iter, lower_sparse_buffer][own - 1 : wanted - 1]:
        func = lower(func)
    return func.script()
