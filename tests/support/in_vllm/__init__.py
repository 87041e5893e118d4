"""Runs functions inside vLLM. It changes the environment and patches torch, so each rank is a process of its own."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
QUIET = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def _start(environment):
    os.environ.update(environment)


def _call(name, arguments, options):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"support.in_vllm.{module}"), function)(*arguments, **options)


class Ranks:
    """ranks("layers.check", ...) calls that function on every rank, and returns the results."""

    def __init__(self, size, folder, gpu=False):
        shared = QUIET | {"TETRAD_VLLM": "1", "WORLD": str(size), "FOLDER": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"VLLM_CACHE_ROOT": str(folder), **({} if gpu else CPU)}
        context = multiprocessing.get_context("spawn")
        self.pools = [
            ProcessPoolExecutor(1, context, _start, (shared | {"OWN_RANK": str(rank)},)) for rank in range(size)
        ]

    def __call__(self, name, *arguments, **options):
        calls = [pool.submit(_call, name, arguments, options) for pool in self.pools]
        return [call.result(timeout=300) for call in calls]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self.pools:
            for process in (pool._processes or {}).values():  # one may be waiting for a rank that failed
                process.kill()
            pool.shutdown(wait=False)
