"""`load_moe` against every MoE block of the installed transformers, as that saves it.

A model that a new release adds fails here until the table of routers has it.
"""

import copy
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch

import tetrad

from support import samples, writers
from support.oracle import LAYER_TOLERANCE, assert_rows

transformers = pytest.importorskip("transformers")
stock = pytest.importorskip("tetrad.integrations.transformers.stock")

EXPERTS, HIDDEN = 16, 64
# Each key that a config has gets the first value whose pattern matches it, so that every step of a router shows.
SETTINGS = {
    "hidden_size": HIDDEN,
    ".*intermediate_size|.*ffn_hidden_size|share_expert_dim": 96,
    "(n_routed|num_local|num|moe_num)_experts": EXPERTS,
    "num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts": 3,
    "(n|num|moe_num)_shared_experts": 1,
    "n_group|num_expert_group": 4,
    "topk_group": 2,
    ".*rout.*scal(e|ing_factor)": 1.75,
    "topk_method": "group_limited_greedy",
    "shared_expert_combination_strategy": "sum",
    "swiglu_limit": 2.0,
}
OTHERWISE = {"topk_method": "greedy", "expert_selection_fn": "sigmoid", "use_expert_bias": False}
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
NOT_FOUND = "dbrx", "jetmoe", "nllb_moe", "switch_transformers"  # as in test_architectures.py


def blocks():
    """The classes that hold a language model's routed experts."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for source in path.read_text(encoding="utf-8").split("\nclass ")[1:]:
            name, holds_experts = source.partition("(")[0], re.search(r"self\.experts(: \S+)? = \w+Experts\(", source)
            if holds_experts and "Vision" not in name and path.parent.name not in NOT_FOUND:
                yield pytest.param(path.parent.name, path.stem, name, id=name)


def config_for(folder, block):
    module = importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")
    own = [each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__]
    own = [each for each in own if "Vision" not in each.__name__ and ("Talker" in each.__name__) == ("Talker" in block)]
    return next(each() for each in own if any("experts" in key for key in inspect.signature(each.__init__).parameters))


def small(config, otherwise):
    config = copy.deepcopy(config)
    config._experts_implementation = "eager"
    if "talker" in config.model_type:  # its class leaves this to the checkpoint
        config.shared_expert_intermediate_size = 96
    for key, stated in config.to_dict().items():
        value = next((value for pattern, value in SETTINGS.items() if re.fullmatch(pattern, key)), stated)
        if otherwise and key in ("norm_topk_prob", "moe_renormalize") and not hasattr(config, "topk_method"):
            value = not value
        value = OTHERWISE.get(key, value) if otherwise else value
        if value != stated:
            setattr(config, key, value)
    return config


def random_block(kind, config, layer):
    """In float64, with the values that its checkpoint will load to, and that checkpoint's tensors."""
    parameters = inspect.signature(kind.__init__).parameters
    block = kind(config, **{"layer_idx": layer} if "layer_idx" in parameters else {}).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, tensor in block.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape).bfloat16() / (16 if "correction" in name else 8))
    tensors = {f"model.layers.{layer}.mlp.{name}": tensor.bfloat16() for name, tensor in block.state_dict().items()}
    for name in stock.matrices(block.experts):
        for values in stock.split(block.experts, name, getattr(block.experts, name)).values():
            values.copy_(tetrad.quantize(values, "int4").dequantize(values.dtype))
    return block.float(), tensors


@pytest.mark.parametrize(("folder", "file", "name"), list(blocks()))
def test_a_block_is_its_models(tmp_path, folder, file, name):
    default, layer = config_for(folder, name), 5
    if folder in REFUSED:
        tensors = writers.checkpoint(samples.layer_weights(2, 32, 32))[1]
        with pytest.raises(ValueError, match=REFUSED[folder]):
            tetrad.load_moe(writers.save(tmp_path, {"model_type": default.model_type}, tensors), 1)
        return
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.{file}"), name)
    for otherwise in False, True:
        config = small(default, otherwise)
        block, tensors = random_block(kind, config, layer)
        source = writers.save(tmp_path, json.loads(config.to_json_string(use_diff=False)), tensors)
        x = samples.rows(40, HIDDEN)
        expected = block(x.float()[None])
        expected = (expected[0] if isinstance(expected, tuple) else expected).view(x.shape).double()
        assert_rows(tetrad.load_moe(source, layer, device="cpu", quantize="int4")(x), expected, LAYER_TOLERANCE)
