"""One small layer, for tests of how a checkpoint is found and read."""

import tetrad

from support import oracle, samples
from support.oracle import LAYER_TOLERANCE, assert_rows

WEIGHTS = samples.layer_weights(5, 64, 160)
OTHER_WEIGHTS = samples.layer_weights(5, 64, 160, seed=1)
WITH_ZEROS = samples.layer_weights(5, 64, 160, scheme="int4_g32_zeros_fp16")
FOR_GGUF = samples.layer_weights(5, 64, 160, scheme="int4_g32_fp16")
INPUTS = samples.rows(9, 64), *samples.routing(9, 5, 2)


def by_expert(name):
    return "late.safetensors" if ".experts.3." in name or ".experts.4." in name else "early.safetensors"


def assert_loads(source, weights=WEIGHTS, load=None, **formula):
    """Layer 1 computes `formula` on `weights`. `load` holds further arguments of load_experts."""
    y = tetrad.load_experts(source, 1, device="cpu", **load or {})(*INPUTS)
    assert_rows(y, oracle.layer(INPUTS[0], weights, *INPUTS[1:], **formula), LAYER_TOLERANCE)
