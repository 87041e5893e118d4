"""Assertions that run inside SGLang."""

import os
import runpy
import sys
from pathlib import Path

from support.ranks import Ranks

CPU = {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
STUBS = Path(__file__).with_name("stubs")

if "OWN_RANK" in os.environ:  # its interpreter started before it had the environment
    runpy.run_path(str(STUBS / "sitecustomize.py"))


def ranks(size, folder, gpu=False):
    environment = {"TETRAD_SGLANG": "1", "PYTHONPATH": os.pathsep.join([str(STUBS), *sys.path])}
    environment |= {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"}
    return Ranks(__name__, size, folder, environment | {"SGLANG_HOST_IP": "127.0.0.1"} | ({} if gpu else CPU))
