"""Assertions that run inside vLLM."""

from support.ranks import Ranks

CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
QUIET = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def ranks(size, folder, gpu=False):
    environment = QUIET | {"TETRAD_VLLM": "1", "VLLM_CACHE_ROOT": str(folder), **({} if gpu else CPU)}
    return Ranks(__name__, size, folder, environment)
