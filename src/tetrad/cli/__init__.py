"""The `tetrad` command. Each subcommand is a module with HELP, add_arguments and run."""

import argparse
import signal
import sys
import warnings

from tetrad.backends.cuda.compiler import CompileError
from tetrad.bench.check import WrongResultError
from tetrad.cli import bench, compile, info, quantize
from tetrad.cli.messages import in_flags
from tetrad.runtime.first_use import WrongKernelError
from tetrad.specs.version import VERSION

_COMMANDS = {"bench": bench, "info": info, "compile": compile, "quantize": quantize}


def main(argv: list[str] | None = None) -> int:
    description = "GPU kernels for the expert layers of 4-bit Mixture-of-Experts models."
    parser = argparse.ArgumentParser(prog="tetrad", description=description)
    parser.add_argument("--version", action="version", version=f"tetrad {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.HELP))

    args = parser.parse_args(argv)

    def say(message: object, *_: object) -> None:
        print(f"tetrad {args.command}: {in_flags(message, args)}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = say  # type: ignore[assignment]
            _COMMANDS[args.command].run(args)
    except (ValueError, OSError, CompileError, WrongKernelError, WrongResultError) as error:
        say(error)
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    return 0
