"""`pytest --record FILE` notes how the tests of each GPU backend fared. The README's table of chips comes from that."""

import json
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path

from tetrad.specs.chips import Target, default_device


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, metavar="FILE", help="note this GPU's results in a JSON file")


def pytest_configure(config):
    if config.option.record and not hasattr(config, "workerinput"):  # xdist's workers report to the controller
        config.pluginmanager.register(Recorder(config.option.record))


class Recorder:
    def __init__(self, path):
        self.path, self.outcomes = path, defaultdict(Counter)

    def pytest_runtest_logreport(self, report):
        backend = dict(report.user_properties).get("backend")
        if backend and "gpu" in report.keywords and (report.when == "call" or not report.passed):
            self.outcomes[backend][report.outcome] += 1

    def pytest_sessionfinish(self):
        """Other GPUs' entries stay, and so do those of backends that did not run."""
        target, runs = Target.of(default_device()), json.loads(self.path.read_text()) if self.path.exists() else {}
        run = runs.setdefault(target.name, {"arch": target.arch, "backends": {}})
        run["versions"] = {name: metadata.version(name) for name in ("torch", "triton")}
        run["backends"] |= {backend: dict(counts) for backend, counts in self.outcomes.items()}
        self.path.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n")
