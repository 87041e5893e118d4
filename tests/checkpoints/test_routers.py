"""`load_moe` against every MoE block of the installed transformers, as that saves it.

A model that a new release adds fails here until the table of routers has it.
"""

import json

import pytest
import torch

import tetrad

from support import samples, writers
from support.oracle import LAYER_TOLERANCE, assert_rows

moe_blocks = pytest.importorskip("support.moe_blocks")
stock = pytest.importorskip("tetrad.integrations.transformers.stock")

REFUSED = {
    "axk1": "normalizes the block",
    "diffusion_gemma": "another input",
    "ergo": "normalizes each",
    "ernie4_5_vl_moe": "another for images",
    "gemma4": "another input",
    "inkling": "join the renormalizing",
    "kolibri1": "to the logits",
    "kolibri1_1": "to the logits",
    "llama4": "input by its router weight",
    "longcat_flash": "return their input",
    "muse_spark": "a projection",
    "phimoe": "SparseMixer",
    "zaya": "carries a state",
}


def randomized(block, layer):
    """In float32, with the values that its checkpoint will load to, and that checkpoint's tensors."""
    torch.manual_seed(0)
    for name, tensor in block.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape).bfloat16() / (16 if "correction" in name else 8))
    tensors = {f"model.layers.{layer}.mlp.{name}": tensor.bfloat16() for name, tensor in block.state_dict().items()}
    for name in stock.matrices(block.experts):
        for values in stock.split(block.experts, name, getattr(block.experts, name)).values():
            values.copy_(tetrad.quantize(values, "int4").dequantize(values.dtype))
    return block.float(), tensors


@pytest.mark.parametrize(("folder", "file", "name"), list(moe_blocks.blocks()))
def test_a_block_is_its_models(tmp_path, folder, file, name):
    default, layer = moe_blocks.config_for(folder, name), 5
    if folder in REFUSED:
        tensors = writers.checkpoint(samples.layer_weights(2, 32, 32))[1]
        with pytest.raises(ValueError, match=REFUSED[folder]):
            tetrad.load_moe(writers.save(tmp_path, {"model_type": default.model_type}, tensors), 1)
        return
    for otherwise in False, True:
        config = moe_blocks.small(default, otherwise)
        block, tensors = randomized(moe_blocks.build(folder, file, name, config, layer), layer)
        source = writers.save(tmp_path, json.loads(config.to_json_string(use_diff=False)), tensors)
        x = samples.rows(40, moe_blocks.HIDDEN)
        expected = block(x.float()[None])
        expected = (expected[0] if isinstance(expected, tuple) else expected).view(x.shape).double()
        assert_rows(tetrad.load_moe(source, layer, device="cpu", quantize="int4")(x), expected, LAYER_TOLERANCE)
