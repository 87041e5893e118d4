"""Installs the real SGLang for the tests on a machine without a GPU, beside the CPU build of torch that is there.

It replaces transformers and compressed-tensors with the versions that SGLang pins, so use an environment of its own.
"""

import importlib.metadata
import re
import subprocess
import sys

# What its layer and its engine import. Its other requirements need a GPU, or would replace torch with a CUDA build.
NEEDED = """
    aiohttp apache-tvm-ffi blake3 compressed-tensors dill einops fastapi gguf jsonschema loguru meteorjson msgspec
    openai openai-harmony partial-json-parser pillow psutil pybase64 pydantic python-multipart pyzmq requests
    sentencepiece setproctitle transformers uvicorn uvloop xgrammar zstandard
"""


def install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", *arguments], check=True)


def main() -> None:
    install("--no-deps", "sglang==1.0.*")
    importlib.invalidate_caches()
    stated = [each for each in importlib.metadata.requires("sglang") or () if "extra ==" not in each]
    by_name = {re.split(r"[^\w-]", each)[0].replace("_", "-"): each for each in stated}
    install(f"torch=={importlib.metadata.version('torch')}", *(by_name.get(name, name) for name in NEEDED.split()))


if __name__ == "__main__":
    main()
