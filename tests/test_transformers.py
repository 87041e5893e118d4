"""tetrad.from_pretrained, against float32 models that hold the same values."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file

import tetrad

import samples
import writers

transformers = pytest.importorskip("transformers")
import tiny_models  # noqa: E402

pytestmark = pytest.mark.usefixtures("unpoisoned")

PROMPT = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
FOLDERS = sorted(path.parent.name for path in samples.SHARED.glob("*/config.json"))


def assert_logits(model, expected, ids=PROMPT, tolerance=0.03):
    actual = model(ids.to(model.device)).logits.float().cpu()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    print(f"{errors.max():.4f} {errors.median():.4f}")
    assert errors.max() < tolerance


def names_of(model, kind):
    return [name for name, module in model.named_modules() if type(module).__name__ == kind]


@samples.needs_shared
@pytest.mark.parametrize("name", FOLDERS)
def test_sample_checkpoints(name, real_device):
    expected = load_file(samples.SHARED / name / "expected.safetensors")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=RuntimeWarning)
        model = tetrad.from_pretrained(samples.SHARED / name, device=real_device)
    assert_logits(model, expected["logits"], expected["input_ids"])
    assert names_of(model, "PackedExperts") and not any("experts.down" in name for name in model.state_dict() if "shared" not in name)
    assert bool(names_of(model, "PackedLinear")) != name.startswith(("ct_int4_kimi", "modelopt", "mxfp4"))
