"""The `tetrad` command. Each subcommand is a module with HELP, add_arguments and run."""

import argparse
import sys

from tetrad.backends.cuda.compiler import CompileError
from tetrad.bench.runner import WrongResultError
from tetrad.cli import bench, compile, info
from tetrad.specs.version import VERSION

_COMMANDS = {"bench": bench, "info": info, "compile": compile}


def main(argv: list[str] | None = None) -> int:
    description = "GPU kernels for the expert layers of 4-bit Mixture-of-Experts models."
    parser = argparse.ArgumentParser(prog="tetrad", description=description)
    parser.add_argument("--version", action="version", version=f"tetrad {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.HELP))

    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except (ValueError, OSError, CompileError, WrongResultError) as error:
        print(f"tetrad {args.command}: {error}", file=sys.stderr)
        return 1
    return 0
