"""The plugin, under the real vLLM. tests/support/in_vllm holds the assertions."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tetrad

from support import generation, in_vllm, writers
from support.engine_formats import UNEVEN

FIVE = ["int4", "gpt_oss", "modelopt", "gptq", "awq"]
OTHERS = ["int4_zeros", "int4_channel", "ct_mxfp4", "ct_nvfp4", "mxfp4", "modelopt_mixed", "gptq_v2_channel"]
OTHERS += ["int8_zeros", "gptq_int8", "int8_down", "finer_down", "gptq_int8_down", "deepseek_v4"]
ONE_RANK_ONLY = [
    "auto_round",
    "auto_round_awq",
    "auto_round_mxfp4",
    "auto_round_int8_down",
    "wna16",
    "quark",
]  # other names for the same tensors
MODELS = ["qwen3", "gpt_oss"]


def _ranks(size, folders, gpu=False):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    return in_vllm.ranks(size, folders.mktemp("ranks"), gpu)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def one(request, tmp_path_factory):
    with _ranks(1, tmp_path_factory, request.param == "cuda") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with _ranks(2, tmp_path_factory) as ranks:
        yield ranks


@pytest.mark.parametrize("switch", [None, "", "0"])
def test_the_entry_point_imports_nothing_while_off(switch):
    code = "import sys, tetrad_vllm; tetrad_vllm.register(); assert not {'tetrad', 'torch', 'vllm'} & set(sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != "TETRAD_VLLM"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)} | ({} if switch is None else {"TETRAD_VLLM": switch})
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_mistyped_switch_is_refused(monkeypatch):
    import tetrad_vllm

    monkeypatch.setenv("TETRAD_VLLM", "ture")
    with pytest.raises(ValueError, match="TETRAD_VLLM must be 0, auto, 1 or force, got 'ture'"):
        tetrad_vllm.register()


@pytest.mark.parametrize("format", FIVE + OTHERS + ONE_RANK_ONLY)
def test_one_rank(one, format):
    one("layers.check", format)
    one("layers.check_memory", format)


@pytest.mark.parametrize("format", ["gptq", "awq", "modelopt"])
def test_float16(one, format):
    one("layers.check", format, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"activation": "gelu_tanh", "swiglu_limit": 0.5}, {"activation": "gelu_tanh"}),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
            {"activation": "gpt_oss_swiglu", "limit": 2, "alpha": 1.5, "beta": 0.5},
        ),
        (
            {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
            {"activation": "situ", "alpha": 2, "beta": 3},
        ),
        ({"has_bias": True}, {}),
    ],
    ids=["clamped", "gelu_tanh", "uninterleaved", "situ", "bias"],
)
def test_activations(one, options, formula):
    one("layers.check", "int4", formula=formula, **options)


@pytest.mark.parametrize("format", ["int4", "modelopt"])
def test_an_ungated_layer(one, format):
    one("layers.check_ungated", format)


@pytest.mark.parametrize("format", ["int4", "gpt_oss"])
def test_the_batched_form(one, format):
    one("layers.check_batched", format)


@pytest.mark.parametrize("check", ["weights_on_the_input", "batch_invariance", "workspace", "versions", "offloading"])
def test_what_the_engine_asks_for(one, check):
    one(f"layers.check_{check}")


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("format", [*FIVE, "ct_nvfp4"])
def test_reloading_in_place(one, format, mode):
    one("layers.check_reloading", format, mode)


@pytest.mark.parametrize("format", FIVE)
def test_moving_an_expert_is_copying_its_rows(one, format):
    one("layers.check_moving_rows", format)


@pytest.mark.parametrize(
    ("format", "options"),
    [("int4", {}), ("int4", {"shared": True}), ("modelopt", {"fused": True}), ("gpt_oss", {"fused": True})],
)
def test_several_adapters_in_a_batch(one, format, options):
    one("lora.check", format, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ({}, {}),
        ({}, {"format": "gpt_oss"}),
        ({"renormalize": False}, {"shared": True}),
        ({"score": "sigmoid"}, {}),
        ({"score": "sigmoid", "biased": True, "scale": 2.5}, {}),
        ({"score": "softmax", "biased": True, "scale": 2.5, "renormalize": False}, {}),
        ({"score": "sqrt_softplus", "biased": True, "scale": 1.5}, {}),
        ({"score": "sigmoid", "biased": True, "groups": (4, 2), "scale": 2.5}, {"shared": True}),
        ({"groups": (4, 2), "scale": 16.0, "renormalize": False}, {}),
    ],
    ids=str,
)
def test_one_token_is_routed_by_tetrad(one, formula, options):
    one("routing.check", formula, **options)


def test_any_other_call_is_routed_by_vllm(one):
    one("routing.check_who_keeps_the_stock_router")


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_one_token_on_two_ranks(two, split):
    two("routing.check", {}, split=split)


def _scheme(**weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("format", "reason", "options"),
    [
        ("int4", "--fully-sharded-loras", {"lora": {"fully_sharded_loras": True}}),
        ("int4", "--max-loras times", {"lora": {"max_loras": 1025}}),
        ("int4", "--moe-backend asks for marlin", {"backend": "marlin"}),
        ("int4", "swiglustep", {"activation": "swiglustep"}),
        ("int4", "swigluoai", {"activation": "swigluoai"}),
        ("int4", "torch.float32", {"dtype": torch.float32}),
        ("int4", "top-k is 33", {"top_k": 33, "sizes": (64, 128, 128)}),
        ("int4", "176 columns are no multiple of 32", {"sizes": (4, 128, 176)}),
        ("int4", "does not quantize", {"settings": {"ignore": ["re:.*experts.*"]}}),
        ("int4", "2 bits", {"settings": _scheme(num_bits=2)}),
        ("int4", "16 columns", {"settings": _scheme(group_size=16)}),
        ("gptq", "gate and up have different", {"settings": {"dynamic": {"+:.*up_proj": {"bits": 8}}}}),
        ("gptq", "does not quantize", {"settings": {"dynamic": {"-:.*down_proj": {}}}}),
        ("gptq", "3 bits", {"settings": {"dynamic": {"+:.*experts": {"bits": 3}}}}),
        ("gptq", "does not quantize", {"settings": {"dynamic": {"-:.*experts": {}}}}),
        ("awq", "does not quantize", {"settings": {"modules_to_not_convert": ["moe"]}}),
        ("auto_round", "2 bits", {"settings": {"extra_config": {"moe.experts": {"bits": 2}}}}),
        ("auto_round", "does not quantize", {"settings": {"extra_config": {"model.moe.experts": {"bits": 16}}}}),
        ("auto_round", "asymmetric", {"settings": {"sym": False}}),
        ("wna16", "asymmetric", {"settings": {"sym": False}}),
        ("wna16", "does not quantize", {"settings": {"dynamic": {"-:.*experts": {}}}}),
        ("modelopt", "does not quantize", {"settings": {"ignore": ["moe.*"]}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_stays_stock_and_says_why(one, format, reason, options):
    one("layers.check_stays_stock", format, reason, **options)


@pytest.mark.parametrize(
    ("quantization", "reason"), [(None, "does not quantize"), ("fp8", "does not take the quantization fp8")]
)
def test_other_quantizations_stay_stock_and_say_so(one, quantization, reason):
    one("layers.check_other_quantization", quantization, reason)


@pytest.mark.parametrize(
    ("format", "kernels"),
    [
        ("int4", {"gfx950": "AITER"}),
        ("gptq", {}),
        ("gpt_oss", {"sm_100": "TRT-LLM", "gfx950": "AITER"}),
        ("mxfp4", {"sm_100": "TRT-LLM", "sm_120": "DeepGEMM", "gfx950": "AITER"}),
        ("ct_mxfp4", {"sm_100": "CUTLASS", "sm_120": "CUTLASS"}),
        ("ct_nvfp4", {"sm_100": "TRT-LLM", "sm_120": "CUTLASS"}),
        ("modelopt", {"sm_100": "TRT-LLM", "sm_120": "CUTLASS"}),
        ("modelopt_w4a16", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_auto_yields_to_a_native_kernel_and_1_warns(one, format, kernels):
    for arch in "sm_80", "sm_90", "sm_100", "sm_120", "gfx950":
        one("layers.check_native", format, arch, kernels.get(arch))
    one("layers.check_native", format, "gfx950", None, aiter=False)


@pytest.mark.parametrize(
    ("format", "suffix", "value", "message"),
    [("int4", "weight_scale", torch.nan, "scales of expert 0 hold a NaN"), ("gptq", "qzeros", 0x12345678, "qzeros")],
)
def test_damaged_weights_name_their_layer(one, format, suffix, value, message):
    one("layers.check_refuses", format, suffix, value, message)


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        ("int4", "int4_g128"),
        ("int8_zeros", "int4_g128_zeros"),
        ("gptq_int8", "int8_g128_fp16+int4_g128_fp16"),
        ("int4_channel", "int4_row+int8_row"),
    ],
)
def test_tensors_that_contradict_the_config(one, format, scheme):
    one("layers.check_misstated", format, scheme)


@pytest.mark.parametrize(("expert_dtype", "algorithm"), [("fp4", "NVFP4"), ("fp8", "")])
def test_other_exports_of_deepseek_v4(one, expert_dtype, algorithm):
    one("layers.check_deepseek", expert_dtype, algorithm)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="timing needs the GPU to itself")
def test_as_fast_as_calling_experts_directly(tmp_path_factory):
    with _ranks(1, tmp_path_factory, gpu=True) as rank:
        (times,) = rank("layers.time_beside_experts")
    print(
        *(f"\n{tokens} tokens: {ours:.1f} us in vLLM, {alone:.1f} us alone" for tokens, (ours, alone) in times.items())
    )
    assert all(ours < 1.03 * alone for ours, alone in times.values())


@pytest.mark.parametrize("split", ["tp", "ep"])
@pytest.mark.parametrize("format", FIVE + OTHERS)
def test_two_ranks(two, format, split):
    two("layers.check", format, split)


@pytest.mark.parametrize("format", ["int4_zeros", "gptq", "awq"])
def test_a_rank_may_cut_a_group(two, format):
    two("layers.check", format, sizes=(4, 256, 640))
    two("layers.check_reloading", format, "layerwise", sizes=(4, 256, 640))


@pytest.mark.parametrize(("format", "width"), UNEVEN)
def test_a_share_may_have_any_width(two, format, width):
    two("layers.check", format, sizes=(4, 256, width))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_padded_share_reloads(two, mode):
    two("layers.check_reloading", "int4", mode, sizes=(4, 256, 96), has_bias=True)


def test_a_padded_share_is_quantized_as_it_loads_but_takes_no_adapters(two):
    two("layers.check_quantizing", "nvfp4", sizes=(4, 256, 80))
    two("layers.check_stays_stock", "int4", "LoRA is enabled, and", lora={"max_loras": 1}, sizes=(4, 256, 96))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_the_last_rank_of_gpt_oss_may_be_short(two, mode):
    two("layers.check_reloading", "gpt_oss", mode, sizes=(4, 96, 160))


def test_two_ranks_in_the_batched_form(two):
    two("layers.check_batched", "int4", "ep")


@pytest.mark.parametrize("format", ["int4", "gpt_oss", "modelopt"])
def test_load_balancing_between_ranks(two, format):
    two("layers.check_load_balancing", format)


@pytest.mark.parametrize(
    ("format", "split", "fused"),
    [("int4", "tp", False), ("int4", "ep", False), ("int4", "dp+ep", False), ("gpt_oss", "tp", True)],
)
def test_adapters_on_two_ranks(two, format, split, fused):
    two("lora.check", format, split, fused=fused)


@pytest.mark.parametrize("split", ["dp", "dp+ep"])
def test_data_parallelism(two, split):
    two("layers.check", "int4", split)


def _assert_generates(rank, folder, model, **options):
    from support import tiny_models

    reference, *checkpoint = getattr(tiny_models, model)()
    _assert_serves(rank, writers.save(folder, *checkpoint), reference, "TetradMethod", **options)


def _assert_serves(rank, folder, reference, method, **options):
    ((methods, results),) = rank("engine.generate", str(folder), generation.PROMPTS, generation.STEPS, **options)
    assert methods == {method}
    generation.assert_follows(results, reference)


def test_the_engine_generates(tmp_path_factory):
    options = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    with _ranks(1, tmp_path_factory) as rank:
        for model in MODELS:
            _assert_generates(rank, tmp_path_factory.mktemp(model), model, **options)

        from support import tiny_models

        tiny_models.qwen3()[0].bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("plain"))
        rounded = tiny_models.qwen3()[0]
        for stack in (each for each in rounded.parameters() if each.ndim == 3):
            stack.copy_(tetrad.quantize(stack.bfloat16(), "int4").dequantize(torch.float32))
        _assert_serves(rank, folder, rounded, "TetradQuantizingMethod", quantize="int4", **options)


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["tetrad", "stock"])
def test_the_engine_serves_what_tetrad_saved(tmp_path_factory, tmp_path, stock):
    """vLLM's CUDA wheel has no INT4 experts for a CPU."""
    from support import tiny_models

    tiny_models.qwen3()[0].bfloat16().save_pretrained(tmp_path / "source")
    model = tetrad.from_pretrained(tmp_path / "source", quantize="int4", search=True, device="cpu")
    model.save_pretrained(tmp_path / "saved")
    method, options = "TetradMethod", {"compilation_config": {"custom_ops": ["none"]}}
    if stock:
        method = "CompressedTensorsWNA16MoEMethod"
        options = {"moe_backend": "triton", "attention_backend": "TRITON_ATTN"}
    with _ranks(1, tmp_path_factory, gpu=stock) as rank:
        _assert_serves(rank, tmp_path / "saved", model, method, enforce_eager=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "options",
    [{"enforce_eager": True}, {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}, {}],
    ids=["eager", "graphs", "compiled"],
)
def test_the_engine_generates_on_a_gpu(tmp_path_factory, tmp_path, model, options):
    with _ranks(1, tmp_path_factory, gpu=True) as rank:
        _assert_generates(rank, tmp_path, model, attention_backend="TRITON_ATTN", **options)


@pytest.mark.parametrize("format, input_format", [("int4", "fp8"), ("gpt_oss", "fp8"), ("modelopt", "nvfp4")])
def test_quantized_activations(one, format, input_format):
    one("layers.check_input_format", format, input_format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_quantizing_as_it_loads(one, format, dtype):
    one("layers.check_quantizing", format, dtype=dtype)


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_quantizing_on_two_ranks(two, split):
    two("layers.check_quantizing", "nvfp4", split)


def test_an_input_format_that_cannot_be_honoured(one):
    one("layers.check_input_format_is_refused")


def test_the_engine_benchmark_judges_its_sides(one, tmp_path):
    one("bench.check_verdicts")
    one("bench.check_log")
    one("bench.check_shares", str(tmp_path))


@pytest.mark.parametrize("config, route", [("gpt-oss-120b", []), ("qwen3-30b", ["--offline"])])
def test_the_engine_benchmark_on_a_small_seeded_model(tmp_path_factory, tmp_path, config, route):
    stated = json.loads((Path(__file__).parents[2] / f"tools/bench_vllm/configs/{config}.json").read_text())
    small = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 64}
    small |= {"num_key_value_heads": 1, "num_experts_per_tok": 2, "num_experts": 8, "num_local_experts": 8}
    small |= {"moe_intermediate_size": 64, "intermediate_size": 64}
    (file := tmp_path / "config.json").write_text(json.dumps({key: small.get(key, stated[key]) for key in stated}))
    rows = ["--concurrency", "2", "--input-tokens=8", "--output-tokens=4", "--prefill=32", "--rounds=1", "--profile"]
    engine = ["--enforce-eager", "--kv-cache-memory-bytes=16777216", "--gpu-memory-utilization=0.1", "--max-num-seqs=8"]
    engine += ['--compilation-config={"custom_ops": ["none"]}']
    with _ranks(1, tmp_path_factory) as rank:
        (printed,) = rank("bench.printed_by", str(file), *rows, *route, *engine, "--sides=tetrad", f"--out={tmp_path}")
    assert "each layer uses 8 or more of 8 experts" in printed and "run on its pytorch backend" in printed
    assert re.search(r"2 at once \| tetrad [1-9]\d* tokens/s, .*\nprefill of 32 \| tetrad [1-9]\d* tokens/s", printed)
    saved = json.loads((tmp_path / "summary.json").read_text())
    assert [load["concurrency"] for load in saved["loads"]] == [2, 1] and saved["routing"]["fewest_used"] == 8
    assert all(row["tokens_per_s"] > 0 and "tetrad_share" in row for row in saved["sides"]["tetrad"]["rows"])


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_its_layer_as_the_benchmarks_rival(tmp_path_factory, on_gpu):
    with _ranks(1, tmp_path_factory, on_gpu) as rank:
        for scheme, adapters in ("int4_g32", 0), ("nvfp4", 0), ("mxfp4 gpt-oss", 0), ("int4_g32", 4):
            rank("rival.check", scheme, adapters)
