"""Every MoE block of the installed transformers, with a small config in which each step of its router shows."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import transformers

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


def build(folder, file, name, config, layer):
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.{file}"), name)
    parameters = inspect.signature(kind.__init__).parameters
    return kind(config, **{"layer_idx": layer} if "layer_idx" in parameters else {}).eval().requires_grad_(False)
