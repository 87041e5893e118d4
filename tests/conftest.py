from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import samples

pytest_plugins = ["support.backends", "support.hub", "support.poison", "support.recording"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow cases, as CI does")
    parser.addoption("--thorough", action="store_true", help="add those, and the exhaustive ones, which take hours")
    parser.addoption("--checkpoints", type=Path, default=samples.CHECKPOINTS, help="a folder of sample checkpoints")


def pytest_configure(config):
    config.option.slow |= config.option.thorough


def pytest_generate_tests(metafunc):
    """sample_checkpoint: the folder of each. sample_model: those that transformers can build."""
    for fixture, marker_file in ("sample_checkpoint", "expected.safetensors"), ("sample_model", "config.json"):
        if fixture in metafunc.fixturenames:
            folders = sorted(path.parent for path in metafunc.config.option.checkpoints.glob(f"*/{marker_file}"))
            metafunc.parametrize(fixture, folders, ids=lambda folder: folder.name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("exhaustive") and not item.config.option.thorough:
        pytest.skip("exhaustive: pass --thorough")
    backend = dict(item.user_properties).get("backend", "")
    is_slow = any(backend.startswith(marker.kwargs.get("on", "")) for marker in item.iter_markers("slow"))
    if is_slow and not item.config.option.slow:
        pytest.skip("slow: pass --slow")
