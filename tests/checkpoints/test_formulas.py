"""A loaded layer computes what its model's experts do, or says why not."""

import math
import re

import pytest
import torch

import tetrad

from support import samples, writers
from support.loading import FOR_GGUF, INPUTS, WEIGHTS, assert_loads

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BIASES = {f"{name}_bias": samples.rows(5, n, seed=len(name)) for name, n in (("gate", 160), ("up", 160), ("down", 64))}


def save(folder, biases=(), extra=None, **settings):
    config, tensors = writers.checkpoint(WEIGHTS)
    for name in biases:
        tensors |= {f"model.layers.1.mlp.experts.{e}.{name[:-5]}_proj.bias": BIASES[name][e] for e in range(5)}
    return writers.save(folder, config | settings, tensors | (extra or {}))


def save_gguf(folder, architecture, **fields):
    fields = {f"{architecture}.{key.replace('__', '.')}": value for key, value in fields.items()}
    return writers.save_gguf(folder / "model.gguf", writers.gguf_tensors(FOR_GGUF), architecture, fields)


@pytest.mark.parametrize(
    ("architecture", "fields", "formula"),
    [
        ("qwen35moe", {}, {}),
        ("llama", {}, {}),
        ("gemma4", {}, {"activation": "gelu_tanh"}),
        ("minimax-m3", {}, {"activation": "gpt_oss_swiglu"}),
        *((name, {"swiglu_clamp_exp": [9.0, 0.5]}, {"limit": 0.5}) for name in ("deepseek4", "glm5-next", "hy_v4")),
        ("maple", {"swiglu_clamp_exp": 0.5}, {"limit": 0.5}),
        ("step35", {"swiglu_clamp_exp": [7.0, 0.0], "swiglu_clamp_shexp": [7.0, 7.0]}, {}),
        *(
            (
                name,
                {"activation__situ_beta": 0.5, "activation__situ_linear_beta": 1.0},
                {"activation": "situ", "alpha": 0.5, "beta": 1.0},
            )
            for name in ("kimi-k3", "inkling2")
        ),
    ],
)
def test_gguf_architectures(tmp_path, architecture, fields, formula):
    assert_loads(save_gguf(tmp_path, architecture, **fields), FOR_GGUF, **formula)


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("bailingmoe3", {"swiglu_clamp_exp": [0.0, 4.0]}, "clamps after its SiLU"),
        ("smallthinker", {}, "activation 'relu', which Tetrad lacks"),
        ("muse-spark", {}, "normalize each expert's result"),
        ("gpt-oss", {}, r"ffn_gate_exps\.bias \(expert 0\) is missing"),
    ],
)
def test_gguf_architectures_that_are_refused(tmp_path, architecture, fields, message):
    with pytest.raises(ValueError, match=message):
        tetrad.load_experts(save_gguf(tmp_path, architecture, **fields), 1)


def test_a_guess_comes_with_a_warning_unless_the_caller_chooses(tmp_path):
    (tmp_path / "gguf").mkdir()
    for source, weights in (save_gguf(tmp_path / "gguf", "unheard-of"), FOR_GGUF), (tmp_path, WEIGHTS):
        save(tmp_path, model_type="unheard-of", hidden_act=None)
        with pytest.warns(RuntimeWarning, match="'unheard-of'.*assumes the activation 'silu'"):
            assert_loads(source, weights)
        assert_loads(source, weights, {"activation": "gelu"}, activation="gelu")
    assert_loads(save(tmp_path, model_type="unheard-of", hidden_act="gelu"), activation="gelu")
    with pytest.warns(RuntimeWarning, match="'silu', after a clamp at 0.5"):
        assert_loads(save(tmp_path, model_type="unheard-of", swiglu_limit=0.5), limit=0.5)


def test_descendants_of_gpt_oss(tmp_path):
    own = {"model_type": "pruned", "swiglu_limit": 2}
    formula = {"activation": "gpt_oss_swiglu", "limit": 2, **BIASES}
    assert_loads(save(tmp_path, BIASES, architectures=["GptOssForCausalLM"], **own), **formula)
    with pytest.warns(RuntimeWarning, match="'pruned'.*assumes the activation 'gpt_oss_swiglu'"):
        assert_loads(save(tmp_path, BIASES, **own), **formula)


@pytest.mark.parametrize("missing", BIASES)
def test_a_model_with_biases_needs_them_all(tmp_path, missing):
    with pytest.raises(ValueError, match=rf"experts\.0\.{missing[:-5]}_proj\.bias is missing"):
        tetrad.load_experts(save(tmp_path, BIASES.keys() - {missing}, model_type="gpt_oss"), 1)


@pytest.mark.parametrize(
    "setting",
    [
        {"swiglu_limits": [0, 7]},
        {"expert_swiglu_limit_list": [0, 4]},
        {"swiglu_alpha": 1.702},
        {"swiglu_beta": 1},
        {"mlp_gate_softcap": 4.0},
        {"moe_activation_clamp": 3},
        {"expert_output_clip": 30.0},
        {"activation_limit": 5},
        {"use_post_expert_norm": True},
    ],
    ids=str,
)
def test_a_key_that_changes_the_formula_is_applied_or_refused(tmp_path, setting):
    for settings in setting, {"text_config": setting}:
        with pytest.raises(ValueError, match=f"{next(iter(setting))}.*activation="):
            tetrad.load_experts(save(tmp_path, **settings), 1)
    assert_loads(tmp_path, load={"activation": "silu"})


def test_keys_that_leave_the_formula_alone(tmp_path):
    settings = {"swiglu_limits": [7, 0], "expert_swiglu_limit_list": [4], "swiglu_limits_shared": [7, 7]}
    settings |= {"share_expert_swiglu_limit_list": [4, 4], "moe_router_logit_softcapping": 30.0, "clip_qkv": 8}
    settings |= {"swiglu": True, "swiglu_alpha": 1.0, "swiglu_beta": 0, "vision_config": {"swiglu_limit": 1}}
    assert_loads(save(tmp_path, **settings))


@pytest.mark.parametrize("name", ["post_expert_norm.weight", "3.act_fn.weight", "0.mid_norm.weight"])
def test_a_tensor_that_changes_the_formula_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=re.escape(name)):
        tetrad.load_experts(save(tmp_path, extra={f"model.layers.1.mlp.experts.{name}": torch.ones(64)}), 1)


@pytest.mark.parametrize("name", ["limit", "alpha", "beta", "expert_map", *BIASES])
def test_none_erases_what_was_found_with_a_warning(tmp_path, name):
    constants = {"limit": 2, "alpha": 1.5, "beta": 0.5}
    save(tmp_path, BIASES, model_type="gpt_oss", **{f"swiglu_{key}": value for key, value in constants.items()})
    with pytest.warns(RuntimeWarning, match=f"{name}=None erases.*leave {name} out.*without it, pass") as told:
        if name == "expert_map":
            assert tetrad.load_experts(tmp_path, 1, ep=(1, 2), expert_map=None).expert_map is None
        else:
            kept = {key: value for key, value in (constants | BIASES).items() if key != name}
            assert_loads(tmp_path, load={name: None}, activation="gpt_oss_swiglu", **kept)
    assert len(told) == 1 and "test" in told[0].filename


def test_none_is_silent_where_it_erases_nothing(tmp_path):
    nones = dict.fromkeys(["activation", "limit", "alpha", "beta", "expert_map", "input_columns", "input_format"])
    assert_loads(save(tmp_path), load=nones | dict.fromkeys(BIASES))
    save(tmp_path, BIASES, model_type="gpt_oss", swiglu_limit=7.0, swiglu_alpha=1.702)
    assert_loads(tmp_path, load=nones, activation="gpt_oss_swiglu", **BIASES)


def test_the_explicit_ways_to_do_without(tmp_path):
    assert_loads(save(tmp_path, model_type="deepseek_v4", swiglu_limit=0.5), load={"limit": math.inf})
    x, ids, weights = INPUTS
    local = tetrad.load_experts(tmp_path, 1, device="cpu", ep=(1, 2), expert_map=torch.arange(2, dtype=torch.int32))
    assert torch.equal(local(x, ids - 3, weights), tetrad.load_experts(tmp_path, 1, device="cpu", ep=(1, 2))(*INPUTS))
