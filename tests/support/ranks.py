"""Runs functions in an engine. That changes the environment and patches torch, so each rank is a process of its own."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def _start(environment):
    os.environ.update(environment)


def _call(package, name, arguments, options):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{package}.{module}"), function)(*arguments, **options)


class Ranks:
    """ranks("layers.check", ...) calls that function of the package on every rank, and returns the results."""

    def __init__(self, package, size, folder, environment):
        shared = environment | {"WORLD": str(size), "FOLDER": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
        self.package, context = package, multiprocessing.get_context("spawn")
        self.pools = [
            ProcessPoolExecutor(1, context, _start, (shared | {"OWN_RANK": str(rank)},)) for rank in range(size)
        ]

    def __call__(self, name, *arguments, **options):
        calls = [pool.submit(_call, self.package, name, arguments, options) for pool in self.pools]
        return [call.result(timeout=600) for call in calls]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self.pools:
            for process in (pool._processes or {}).values():  # one may be waiting for a rank that failed
                process.kill()
            pool.shutdown(wait=False)
