"""The `sparsetir` command. A subcommand imports what it needs, so that `--help` is instant."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from sparsetir import __version__
from sparsetir.errors import SparseTIRError


class _Benchmark(NamedTuple):
    summary: str
    files: str
    feat: str
    default_feats: tuple[int, ...]


_MATRIX = "a .mtx, .npz or .smtx file, gzipped or not"
_GRAPH = f"{_MATRIX} (default: a generated power-law graph)"

# Each name has a module `sparsetir.bench._<name>` with a function `cases`.
_BENCHMARKS = {
    "spmm": _Benchmark(
        "a sparse matrix times a dense one", _GRAPH, "feature sizes", (32, 128, 512)
    ),
    "sddmm": _Benchmark(
        "dot products at a sparse matrix's entries", _GRAPH, "feature sizes", (32, 128, 512)
    ),
    "rgcn": _Benchmark(
        "a relational graph convolution",
        "an .npz of src, dst, rel, num_nodes and num_rels, to which the inverse edges are added "
        "(default: a generated graph)",
        "channels, in and out",
        (32,),
    ),
    "conv": _Benchmark(
        "a submanifold 3x3x3 convolution",
        "a .bin, .npy, .npz or .ply point cloud in metres, cut into 0.05 m voxels "
        "(default: a generated scene)",
        "channels, in and out",
        (32, 64),
    ),
    "attention": _Benchmark(
        "sparse attention with 12 heads",
        f"a mask as {_MATRIX} (default: 4096 tokens with |i - j| <= 256)",
        "sizes of a head",
        (64,),
    ),
    "sage": _Benchmark(
        "a training step of a two-layer GraphSAGE", _GRAPH, "features of every layer", (128,)
    ),
    "gat": _Benchmark(
        "a training step of a two-layer GAT", _GRAPH, "features of every layer", (128,)
    ),
}

_EXIT_WRONG_RESULT = 1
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
    bench = commands.add_parser("bench", help="check an operator and time it beside its peers")
    bench.set_defaults(run=_bench)
    operators = bench.add_subparsers(
        title="operators", dest="operator", metavar="OPERATOR", required=True
    )
    for name, benchmark in _BENCHMARKS.items():
        description = f"Check {benchmark.summary}, and time it beside its peers."
        _add_bench_options(
            operators.add_parser(name, help=benchmark.summary, description=description), benchmark
        )
    return parser


def _add_bench_options(parser: argparse.ArgumentParser, benchmark: _Benchmark) -> None:
    feats = " ".join(map(str, benchmark.default_feats))
    parser.add_argument("files", nargs="*", metavar="FILE", help=benchmark.files)
    parser.add_argument(
        "--feat",
        nargs="+",
        action="extend",
        type=_feature_size,
        metavar="N",
        help=f"{benchmark.feat} (default: {feats}; on cuda-sim, {benchmark.default_feats[0]})",
    )
    parser.add_argument(
        "--target",
        choices=["cpu", "cuda", "cuda-sim"],
        default="cpu",
        help="where to run; cuda-sim checks without timing (default: cpu)",
    )


def _feature_size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        hint = "; put files before --feat" if os.path.isfile(text) else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to 2^31 - 1{hint}")
    return int(text)


def _bench(arguments: argparse.Namespace) -> int:
    from sparsetir.bench._runner import run_benchmark

    benchmark = importlib.import_module(f"sparsetir.bench._{arguments.operator}")
    defaults = _BENCHMARKS[arguments.operator].default_feats
    feats = arguments.feat or (defaults[:1] if arguments.target == "cuda-sim" else defaults)
    passed = run_benchmark(
        arguments.operator, benchmark.cases, arguments.files, feats, arguments.target
    )
    return 0 if passed else _EXIT_WRONG_RESULT
