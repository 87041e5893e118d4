"""`tetrad quantize`: a copy of a checkpoint with its routed experts in 4 bits."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from tetrad.checkpoints.storage import Safetensors, open_checkpoint
from tetrad.formats.catalog import ROUNDED_FORMATS
from tetrad.formats.rounding import Rounding
from tetrad.specs.chips import default_device

HELP = "write a copy of a checkpoint with its routed experts in 4 bits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="SOURCE", help="a folder or hub id with unquantized safetensors files")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--format", choices=list(ROUNDED_FORMATS), default="int4", help="by default int4")
    parser.add_argument("--group-size", type=int, help="for int4: 32 (the default), 64, 128, or -1 for a whole row")
    parser.add_argument(
        "--search",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="choose each scale by its error, or else from its group's largest value, which is faster",
    )
    parser.add_argument("--device", type=_device, help="by default the current GPU, or else the CPU")
    parser.add_argument("--revision", help="for a hub id: a branch, tag or commit")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).cpu().new_empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"{name!r} cannot be used: {str(error).splitlines()[0]}") from error


def run(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ValueError('this needs the package compressed-tensors, which Tetrad\'s extra "quantize" installs')
    from tetrad.checkpoints.writer import folders

    out, format = args.out.expanduser(), ROUNDED_FORMATS[args.format]
    if args.group_size not in (None, *format.group_sizes, *([-1] if format.allows_whole_rows else [])):
        raise ValueError(f"--group-size {args.group_size} is not supported: {format.describe_groups()}")
    folders.check_is_free(out)
    source = open_checkpoint(args.checkpoint, revision=args.revision)
    if not isinstance(source, Safetensors):
        raise ValueError(f"{source.source} is a GGUF model, but SOURCE must have safetensors files")
    rounding = Rounding(args.format, args.group_size, args.search)
    summary = folders.quantize_checkpoint(source, out, rounding, args.device or default_device())

    print("Layer  Error of its experts' weights")
    for layer, error in summary.errors.items():
        print(f"{layer:5}  {error:.2%}")
    print(f"Wrote {out}: {_size(summary.result_bytes)}, from {_size(summary.source_bytes)}.")
    if summary.left_out:
        print(f"Left out other files of weights: {', '.join(summary.left_out)}.")
    for caveat in summary.caveats:
        print(f"Warning: Tetrad loads the result, but {caveat}.", file=sys.stderr)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.2f} MB"
