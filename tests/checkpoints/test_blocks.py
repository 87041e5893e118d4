"""`load_moe`: ranks, the formats of a shared expert, GGUF, and what is refused."""

import itertools

import pytest
import torch
from torch.nn import functional

import tetrad
from tetrad.checkpoints import names
from tetrad.checkpoints.storage import open_checkpoint
from tetrad.checkpoints.storage.checkpoint import setting

from support import oracle, routers, samples, writers
from support.oracle import LAYER_TOLERANCE, assert_rows

EXPERTS, HIDDEN, INTERMEDIATE = 8, 128, 128
BLOCK = "model.layers.1.mlp."
X = samples.rows(12, HIDDEN)


def shared_matrices(tensors):
    return [tensors[f"{BLOCK}shared_experts.{name}.weight"].double() for name in writers.NAMES]


def expected(weights, tensors, shared, **options):
    (gate, up, down), x = shared, X.double()
    options = {
        "score": "sigmoid",
        "selection_bias": tensors[f"{BLOCK}gate.e_score_correction_bias"],
        "scale": 2.5,
    } | options
    routing = routers.choice(x @ tensors[f"{BLOCK}gate.weight"].double().T, 2, **options)
    return oracle.layer(X, weights, *routing) + (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def summed_over_ranks(source, ep, tp, device="cpu"):
    ranks = itertools.product(range(ep), range(tp))
    blocks = (tetrad.load_moe(source, 1, ep=(e, ep), tp=(t, tp), device=device) for e, t in ranks)
    return sum(moe(X.to(device)).cpu().double() for moe in blocks).bfloat16()


@pytest.mark.parametrize(("ep", "tp"), [(1, 1), (3, 1), (1, 4), (4, 2)])
@pytest.mark.parametrize(
    ("scheme", "writer", "packed"),
    [
        ("int4_g32", writers.compressed_tensors, ()),
        ("int4_g128", writers.compressed_tensors, writers.NAMES),
        ("nvfp4", writers.modelopt, writers.NAMES),
        ("int4_g32_zeros_fp16", writers.gptq_v2, ["down_proj"]),
    ],
)
def test_the_ranks_sum_to_the_block(tmp_path, ep, tp, scheme, writer, packed):
    """With eight ranks, half of them get no part of the shared expert."""
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE, scheme=scheme)
    config, tensors = writers.block(weights, writer)
    shared, quantized = shared_matrices(tensors), samples.layer_weights(1, HIDDEN, INTERMEDIATE, seed=9, scheme=scheme)
    for index, (name, w) in enumerate(zip(writers.NAMES, quantized, strict=True)):
        if name in packed:
            del tensors[f"{BLOCK}shared_experts.{name}.weight"]
            tensors |= {f"{BLOCK}shared_experts.{name}.{suffix}": each for suffix, each in writer(w, 0).items()}
            shared[index] = oracle.values(w, 0)
    y = summed_over_ranks(writers.save(tmp_path, config, tensors), ep, tp)
    assert_rows(y, expected(weights, tensors, shared), LAYER_TOLERANCE)


@pytest.fixture
def saved(tmp_path):
    """saved(settings, tensors) gives the folder and the right result. A value of None removes its entry."""
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE)
    config, tensors = writers.block(weights)

    def save(settings=None, changes=None):
        changed = tensors | {BLOCK + name: tensor for name, tensor in (changes or {}).items()}
        parts = config | (settings or {}), changed
        writers.save(tmp_path, *({key: value for key, value in each.items() if value is not None} for each in parts))
        return tmp_path, expected(weights, tensors, shared_matrices(tensors))

    return save


def test_a_packed_shared_expert_moves_compiles_and_survives_a_cast(tmp_path, real_device, unpoisoned):
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE)
    config, tensors = writers.block(weights)
    shared, w = shared_matrices(tensors), weights[1]
    del tensors[f"{BLOCK}shared_experts.up_proj.weight"]
    tensors |= {f"{BLOCK}shared_experts.up_proj.{key}": each for key, each in writers.compressed_tensors(w, 3).items()}
    shared[1] = oracle.values(w, 3)
    moe = tetrad.load_moe(writers.save(tmp_path, config, tensors), 1, device="cpu").to(real_device, torch.bfloat16)
    torch.compiler.reset()
    for call in moe, torch.compile(moe, fullgraph=True, backend="aot_eager"):
        assert_rows(call(X.to(real_device)).cpu(), expected(weights, tensors, shared), LAYER_TOLERANCE)


def test_a_shared_expert_in_fp8_blocks(tmp_path):
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE)
    config, tensors = writers.block(weights)
    shared, scales = [], torch.tensor([[1 / 64, 1 / 128], [1 / 32, 1 / 256]])
    for name, values in zip(writers.NAMES, shared_matrices(tensors), strict=True):
        codes, prefix = (values * 64).to(torch.float8_e4m3fn), f"{BLOCK}shared_experts.{name}"
        tensors |= {f"{prefix}.weight": codes, f"{prefix}.weight_scale_inv": scales}
        shared.append(codes.double() * torch.kron(scales, torch.ones(64, 64)))
    y = summed_over_ranks(writers.save(tmp_path, config, tensors), 1, 2)
    assert_rows(y, expected(weights, tensors, shared), LAYER_TOLERANCE)


def test_fp16_activations_with_a_shared_expert_in_bf16(saved):
    source, right = saved()
    converted = tetrad.load_moe(source, 1, device="cpu", dtype=torch.half)
    assert_rows(converted(X.half()), right, LAYER_TOLERANCE, torch.half)
    with pytest.warns(RuntimeWarning, match="pass dtype=torch.float16 to load_moe"):
        assert_rows(tetrad.load_moe(source, 1, device="cpu")(X.half()), right, LAYER_TOLERANCE, torch.half)


def test_batch_invariance_is_not_promised_in_silence(saved):
    with pytest.warns(RuntimeWarning, match="batch_invariant holds for the routed experts"):
        tetrad.load_moe(saved()[0], 1, device="cpu", batch_invariant=True)


def test_granites_names_with_a_fused_shared_expert_beside_the_block(tmp_path):
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE)
    config, tensors = writers.block(weights)
    gate, up, down = shared = shared_matrices(tensors)
    renamed = {
        name.replace(".mlp.", ".block_sparse_moe."): each for name, each in tensors.items() if ".experts." in name
    }
    renamed["model.layers.1.block_sparse_moe.router.layer.weight"] = tensors[f"{BLOCK}gate.weight"]
    renamed["model.layers.1.shared_mlp.input_linear.weight"] = torch.cat([gate, up]).bfloat16()
    renamed["model.layers.1.shared_mlp.output_linear.weight"] = down.bfloat16()
    y = summed_over_ranks(writers.save(tmp_path, config | {"model_type": "granitemoeshared"}, renamed), 1, 2)
    assert_rows(y, expected(weights, tensors, shared, score="softmax", selection_bias=None, scale=1), LAYER_TOLERANCE)


def test_gguf(tmp_path):
    weights = samples.layer_weights(EXPERTS, HIDDEN, INTERMEDIATE, scheme="mxfp4")
    tensors, stored = writers.block(weights)[1], writers.gguf_tensors(weights)
    shared = shared_matrices(tensors)
    plain = {f"ffn_{role}_shexp.weight": each for role, each in zip(("gate", "up", "down"), shared, strict=True)}
    plain |= {"ffn_gate_inp.weight": tensors[f"{BLOCK}gate.weight"], "ffn_norm.weight": torch.ones(HIDDEN)}
    plain |= {"exp_probs_b.bias": tensors[f"{BLOCK}gate.e_score_correction_bias"], "attn_q.weight": torch.ones(2, 32)}
    stored |= {f"blk.1.{name}": (each.float().numpy(), None) for name, each in plain.items()}
    fields = {"used_count": 2, "gating_func": 2, "weights_scale": 2.5, "weights_norm": True}
    fields = {
        f"deepseek2.expert_{key}": value for key, value in (fields | {"group_count": 4, "group_used_count": 2}).items()
    }
    source = writers.save_gguf(tmp_path / "model.gguf", stored, "deepseek2", fields)
    assert_rows(summed_over_ranks(source, 2, 1), expected(weights, tensors, shared, groups=(4, 2)), LAYER_TOLERANCE)


def test_each_writers_checkpoint_has_a_block(sample_checkpoint):
    """test_routers.py checks what it computes."""
    checkpoint = open_checkpoint(sample_checkpoint)
    moe = tetrad.load_moe(sample_checkpoint, names.expert_layers(checkpoint)[0], device="cpu")
    y = moe(samples.rows(3, moe.hidden_size))
    assert y.isfinite().all() and y.any() and (moe.shared is not None) == ("kimi" in sample_checkpoint.name)
    assert moe.router.top_k == setting(checkpoint.contents.config, "num_experts_per_tok")


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"model_type": "brand_new"}, {}, "'brand_new'.* has a router that Tetrad does not know; load_experts"),
        ({"routed_scaling_factor": None}, {}, "has no routed_scaling_factor"),
        ({"norm_topk_prob": None}, {}, "has no norm_topk_prob"),
        ({"n_group": 4}, {}, "has no topk_group"),
        ({"n_group": 3, "topk_group": 1}, {}, "no valid router .*does not divide"),
        ({"scoring_func": "softmax"}, {}, "names the score 'softmax'"),
        ({"model_type": "nemotron_h", "moe_latent_size": 64}, {}, "sets moe_latent_size to 64"),
        ({"model_type": "step3p5", "swiglu_limits_shared": [0, 16]}, {}, "sets swiglu_limits_shared to 16"),
        ({"shared_expert_combination_strategy": "average"}, {}, "shared_expert_combination_strategy"),
        ({}, {"gate.tid2eid": torch.ones(4, 2)}, "gate.tid2eid is a part of the block that"),
        ({}, {"gate.bias": torch.ones(8)}, "both .*gate.bias"),
        ({"model_type": "mixtral"}, {}, "e_score_correction_bias is a part of the block"),
        ({}, {"gate.weight": None}, "lacks the block's router in model.layers.1.mlp"),
        ({}, {"gate.e_score_correction_bias": None}, "lacks the router's selection_bias"),
        ({}, {"shared_experts.gate_proj.weight": None}, "lacks the shared expert's gate"),
        ({}, {f"shared_experts.{name}.weight": None for name in writers.NAMES}, "lacks the shared expert's up"),
        ({}, {"gate.weight": torch.ones(7, HIDDEN)}, r"mlp.gate has the shape \[7, 128\]"),
        ({}, {"gate.weight": torch.full((8, HIDDEN), torch.nan)}, "gate.weight holds a NaN"),
        ({}, {"gate.e_score_correction_bias": torch.ones(9)}, "e_score_correction_bias must hold one finite"),
        ({}, {"shared_experts.up_proj.weight": torch.ones(64, HIDDEN)}, r"up_proj has the shape \[64, 128\]"),
    ],
)
def test_refusals(saved, settings, changes, message):
    with pytest.raises(ValueError, match=message):
        tetrad.load_moe(saved(settings, changes)[0], 1, device="cpu")
