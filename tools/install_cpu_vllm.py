"""Installs the real vLLM for the tests on a machine without a GPU, beside the CPU build of torch that is there."""

import importlib.metadata
import re
import subprocess
import sys

# These need a GPU, or would replace torch with a CUDA build.
LEFT_OUT = "torch|PyNvVideoCodec|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"


def install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", *arguments], check=True)


def main() -> None:
    wanted = next(each for each in importlib.metadata.requires("tetrad-kernels") or () if each.startswith("vllm"))
    install("--no-deps", wanted.partition(";")[0])
    importlib.invalidate_caches()
    needs = [each for each in importlib.metadata.requires("vllm") or () if "extra ==" not in each]
    install(*(each for each in needs if not re.match(LEFT_OUT, each)))


if __name__ == "__main__":
    main()
