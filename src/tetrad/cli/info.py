"""`tetrad info`: what would run here, and why."""

import argparse
import importlib
import importlib.util

import torch

from tetrad.backends import kernel_cache
from tetrad.backends.cuda import compiler
from tetrad.cli import checkpoint_info
from tetrad.formats import inputs
from tetrad.runtime import choice
from tetrad.runtime.options import OPTIONS, PYTORCH
from tetrad.specs import limits
from tetrad.specs.chips import CHIPS, Target
from tetrad.specs.version import VERSION

HELP = "say what would run here, or what a checkpoint holds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a folder, file or hub id, to describe its expert layers instead")
    parser.add_argument("--ep", type=int, default=1, metavar="N", help="for one of N expert-parallel ranks")
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="for one of N tensor-parallel ranks")


def run(args: argparse.Namespace) -> None:
    if args.checkpoint is not None:
        checkpoint_info.print_layers(args.checkpoint, args.ep, args.tp)
        return
    if args.ep != 1 or args.tp != 1:
        raise ValueError("--ep and --tp need a checkpoint")
    _print_installation()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print("GPU: none that this build of PyTorch can use")
    for device in *gpus, torch.device("cpu"):
        _print_device(device)
    _print_known_chips()


def _print_installation() -> None:
    print(f"tetrad {VERSION}, torch {torch.__version__}")
    try:
        print("NVRTC: {}.{}".format(*compiler.nvrtc_version()))
    except compiler.CompileError:
        print("NVRTC: not found; the CUDA backends and `tetrad compile` need it")
    if importlib.util.find_spec("triton"):
        print(f"Triton: {importlib.import_module('triton').__version__}")
    else:
        print("Triton: not found; AMD GPUs and FP4 activations need it")
    print(f"Kernel cache: {kernel_cache.folder() or 'none'} (TETRAD_CACHE_DIR overrides it)")
    print("Runs: INT4, MXFP4, NVFP4, INT8 and GGUF weights, with BF16 or FP16 activations; some with FP8 or FP4")
    print(f"Limits: {limits.MAX_EXPERTS} experts, top-k {limits.MAX_TOP_K}, {limits.MAX_ROUTES} routed rows a call")


def _print_device(device: torch.device) -> None:
    target = Target.of(device)
    is_gpu = target.sms > 0
    print(f"\n{device}: {target.name}" + (f", {target.arch}, {target.sms} SMs" if is_gpu else ""))
    for option in OPTIONS:
        if (reason := choice.refusal(option, target)) is None:
            print(f"  runs {option.name}: {option.summary}")
            break
        print(f"  not {option.name}: {reason}")
    print(f"  with FP4 activations, runs {choice.choose(target, inputs.NVFP4_INPUT).name}")
    for_fp8 = choice.choose(target, inputs.FP8_INPUT)
    print(f"  with FP8 activations, {'has no kernel' if is_gpu and for_fp8 is PYTORCH else f'runs {for_fp8.name}'}")
    if is_gpu and target.arch not in CHIPS:
        print("  Tetrad has never run on this architecture, or been compiled for it. `tetrad bench` checks it.")


def _print_known_chips() -> None:
    rows = [("Chip", "Architecture", "Backend", "FP4 x FP4 in hardware")]
    for arch, chip in CHIPS.items():
        rows.append((chip.products, arch, choice.default_for(arch).name, ", ".join(chip.fp4_formats) or "no"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\nKnown chips. The README says which of them the kernels have run on.")
    for row in rows:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
