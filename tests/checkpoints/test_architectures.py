"""The table of architectures against every experts class of the installed transformers.

A model that a new release adds fails here until the table has it.
"""

import importlib
import inspect
import json
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tetrad

from support import oracle, samples, writers
from support.oracle import assert_rows

transformers = pytest.importorskip("transformers")

EXPERTS, HIDDEN, INTERMEDIATE = 4, 64, 96
# Large enough to reach every clamp
WEIGHTS = [replace(w, scales=w.scales * 8) for w in samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE)]
SIZES = {
    r"(moe_)?hidden_size|d_model": HIDDEN,
    r".*intermediate_size|.*ffn_hidden_size": INTERMEDIATE,
    r"(n_routed|num_local|num|moe_num)_experts": EXPERTS,
}
# Each of these is refused, for the reason that the pattern matches.
REFUSED = {"ergo": "normalize", "muse_spark": "normalize"}
# Their classes have another interface. test_saved_names.py has these models.
NOT_FOUND = "dbrx", "jetmoe", "nllb_moe", "switch_transformers"


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^class (\w+Experts)\(", path.read_text(encoding="utf-8"), re.MULTILINE):
            if "Shared" not in name.removeprefix("GraniteMoeShared") and path.parent.name not in NOT_FOUND:
                yield pytest.param(path.parent.name, path.stem, name, id=name)


class Watched:
    """A config at this test's sizes, which notes the other keys that are read from it."""

    def __init__(self, config, changes):
        self.config, self.changes, self.read = config, changes, {}

    def __getattr__(self, key):
        if size := next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None):
            return size
        if key == "_experts_implementation":
            return "eager"
        self.read[key] = self.changes[key] if key in self.changes else getattr(self.config, key)
        return self.read[key]


def build(kind, config, changes):
    """The module, and what it has read of its config."""
    watched, known = Watched(config, changes), {"layer_idx": 1, "intermediate_size": INTERMEDIATE}
    parameters = inspect.signature(kind.__init__).parameters
    return kind(watched, **{name: value for name, value in known.items() if name in parameters}), watched.read


def configs_for(folder):
    """Those of the model's configs that describe a language model's experts."""
    module = importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")
    own = [each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__]
    own = [each for each in own if "Vision" not in each.__name__]
    return [each() for each in own if any("experts" in key for key in inspect.signature(each.__init__).parameters)]


def fill(module):
    """Returns the biases that it now has."""
    gate, up, down = (oracle.values(w, slice(None)) for w in WEIGHTS)
    if hasattr(module, "up_proj"):
        stacks = {"up_proj": up}
    elif getattr(module, "is_concatenated", True):
        stacks = {"gate_up_proj": torch.cat([gate, up], 1)}
    else:
        stacks = {"gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2)}
    stacks["down_proj"] = down
    transposed = module.down_proj.shape[1:] == (INTERMEDIATE, HIDDEN)
    for name, values in stacks.items():
        getattr(module, name).data[:EXPERTS] = values.mT if transposed else values
    if not getattr(module, "has_bias", False):
        return {}
    both, last = (getattr(module, f"{name}_bias").data.normal_() for name in stacks)
    gate, up = both.chunk(2, 1) if module.is_concatenated else (both[:, ::2], both[:, 1::2])
    return {"gate_proj": gate, "up_proj": up, "down_proj": last}


def save(folder, module, settings, biases):
    config, tensors = writers.checkpoint([None if hasattr(module, "up_proj") else WEIGHTS[0], *WEIGHTS[1:]])
    for name, bias in biases.items():
        tensors |= {f"model.layers.1.mlp.experts.{e}.{name}.bias": bias[e] for e in range(EXPERTS)}
    settings = {key: value for key, value in settings.items() if not any(re.fullmatch(size, key) for size in SIZES)}
    return writers.save(folder, settings | {"quantization_config": config["quantization_config"]}, tensors)


def results(module, x, ids):
    if "top_k_index" in (names := inspect.signature(module.forward).parameters) or len(names) > 1:
        return module(x, ids, torch.ones(len(x), 1, dtype=x.dtype))
    return module(x[ids[:, 0].argsort(stable=True)])[ids[:, 0].argsort(stable=True).argsort()]  # an equal share each


def changed(key, value):
    """Another value for a key that may be part of a formula."""
    if "limits" in key:
        return [0, 3.0]
    if isinstance(value, float) and "eps" not in key:
        return value * 0.6
    return "gelu" if isinstance(value, str) and "act" in key else value


@pytest.mark.parametrize(("folder", "file", "name"), list(experts_classes()))
def test_a_layer_is_its_models_experts(tmp_path, folder, file, name):
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.{file}"), name)
    configs = configs_for(folder)
    assert configs
    for config in configs:
        read = build(kind, config, {})[1]
        changes = {key: other for key, value in read.items() if (other := changed(key, value)) != value}
        saved = json.loads(config.to_json_string(use_diff=False))
        stored_as = {config.attribute_map.get(key, key): value for key, value in changes.items()}
        # As transformers saves it, with every key left to its default, and with each key that the class reads changed
        for settings, own in (saved, {}), ({"model_type": config.model_type}, {}), (saved | stored_as, changes):
            if folder == "step3p7":  # its config always turns hidden_act into silu
                own = own | {"hidden_act": "silu"}
            module = build(kind, config, own)[0].double().requires_grad_(False)
            source = save(tmp_path, module, settings, fill(module))
            refusal = REFUSED.get(folder) or ("after its SiLU" if "swiglu_limits" in own else None)
            if refusal:
                with pytest.raises(ValueError, match=refusal):
                    tetrad.load_experts(source, 1)
                continue
            if hasattr(module, "up_proj") and own.get("mlp_hidden_act"):
                with pytest.raises(ValueError, match="no gate projection"):
                    tetrad.load_experts(source, 1)
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Tetrad does not know")
                warnings.filterwarnings("ignore", ".*(router weight|return their input)")
                experts = tetrad.load_experts(source, 1, device="cpu")
            x, ids = samples.rows(12, HIDDEN), torch.arange(12)[:, None] % EXPERTS
            assert_rows(experts(x, ids, torch.ones(12, 1)), results(module, x.double(), ids), oracle.LAYER_TOLERANCE)
