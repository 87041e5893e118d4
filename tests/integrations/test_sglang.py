"""The plugin, under the real SGLang. tests/support/in_sglang holds the assertions."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import tetrad_sglang

from support import generation, in_sglang, writers
from support.engine_formats import FORMATS, UNEVEN

FIVE = ["int4", "gpt_oss", "modelopt", "gptq", "awq"]
CUT_OTHERWISE = ["int4_zeros", "int4_channel", "gptq_v2_channel", "int8_zeros", "ct_nvfp4", "mxfp4", "int8_down"]


def _ranks(size, folders, gpu=False):
    if not importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is not installed")
    return in_sglang.ranks(size, folders.mktemp("ranks"), gpu)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def one(request, tmp_path_factory):
    with _ranks(1, tmp_path_factory, request.param == "cuda") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with _ranks(2, tmp_path_factory) as ranks:
        yield ranks


def test_the_entry_point_imports_nothing_while_off():
    code = "import sys, tetrad_sglang; tetrad_sglang.register(); assert not {'tetrad', 'torch'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TETRAD_SGLANG": "0"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_mistyped_switch_stops_the_server(monkeypatch):
    monkeypatch.setenv("TETRAD_SGLANG", "ture")
    with pytest.raises(SystemExit, match="TETRAD_SGLANG must be 0, auto, 1 or force, got 'ture'"):
        tetrad_sglang.register()


@pytest.mark.parametrize(
    "format", sorted(FORMATS.keys() - {"auto_round_mxfp4", "quark", "deepseek_v4"})
)  # vLLM's alone
def test_one_rank(one, format):
    one("layers.check", format)


def test_fp16(one):
    one("layers.check", "gptq", params_dtype=torch.float16)


@pytest.mark.parametrize("split", ["tp", "ep"])
@pytest.mark.parametrize("format", FIVE + CUT_OTHERWISE)
def test_two_ranks(two, format, split):
    two("layers.check", format, split)


@pytest.mark.parametrize("format, width", [("gpt_oss", 96), ("awq", 640), ("int4_zeros", 640), *UNEVEN])
def test_shares_that_cut_groups(two, format, width):
    two("layers.check", format, sizes=(4, 256, width))


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_a_fused_shared_expert(two, split):
    two("layers.check_fused_shared_expert", split)


@pytest.mark.parametrize(
    "options, formula",
    [
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "relu2", "is_gated": False}, {"activation": "relu2"}),
        (
            {"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 0.5},
            {"activation": "situ", "alpha": 2.0, "beta": 0.5},
        ),
        (
            {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
            {"activation": "gpt_oss_swiglu", "alpha": 1.5, "limit": 0.5},
        ),
    ],
)
def test_activations(one, options, formula):
    one("layers.check", "modelopt", formula=formula, **options)


@pytest.mark.parametrize("on_cuda", [False, True])
def test_who_applies_the_routed_scale(one, on_cuda):
    one("layers.check_routed_scale", on_cuda)


@pytest.mark.parametrize("low_latency", [False, True])
@pytest.mark.parametrize("format", ["int4", "gpt_oss"])
def test_deepep(one, format, low_latency):
    one("layers.check_deepep", format, low_latency)


@pytest.mark.parametrize("format", [*FIVE, "int8_down", "finer_down"])
def test_weight_updates(one, format):
    one("layers.check_updates", format)


@pytest.mark.parametrize(
    "name",
    [
        "weights_on_the_input",
        "updates_that_are_refused",
        "moving_experts",
        "batch_invariance",
        "not_quantized",
        "versions",
    ],
)
def test_the_layer(one, name):
    one(f"layers.check_{name}")


@pytest.mark.parametrize(
    "format, reason, options",
    [
        ("int4", "runner backend is humming", {"server": {"moe_runner_backend": "humming"}}),
        ("int4", "all-to-all backend is mooncake", {"server": {"moe_a2a_backend": "mooncake"}}),
        ("int4", "send fp8", {"server": {"moe_a2a_backend": "deepep", "deepep_dispatcher_output_dtype": "fp8"}}),
        ("int4", "single-batch", {"server": {"moe_a2a_backend": "deepep", "enable_single_batch_overlap": True}}),
        ("int4", "LoRA", {"server": {"enable_lora": True}}),
        ("int4", "offloaded", {"server": {"cpu_offload_gb": 1}}),
        ("int4", "sums their results", {"no_combine": True}),
        ("int4", "activation (silu", {"gemm1_clamp_limit": 7.0}),
        ("int4", "activation (silu", {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}),
        ("int4", "biases", {"with_bias": True}),
        ("int4", "float32", {"params_dtype": torch.float32}),
        ("int4", "80 columns are no multiple of 32", {"sizes": (4, 256, 80)}),
        ("int4", "transform_config", {"settings": {"transform_config": {"config_groups": {"u": {}}}}}),
        ("int4", "does not quantize", {"settings": {"ignore": ["re:.*experts.*"]}}),
        ("beside_fp8", "rounds an FP8 shared expert", {"num_fused_shared_experts": 1}),
        ("gptq", "shuffled", {"settings": {"desc_act": True}}),
        ("awq", "does not quantize", {"settings": {"modules_to_not_convert": ["experts"]}}),
        ("modelopt", "NVFP4_AWQ", {"settings": {"quant_algo": "NVFP4_AWQ"}}),
    ],
)
def test_what_keeps_the_stock_kernel(one, format, reason, options, request):
    if reason == "single-batch" and request.node.get_closest_marker("gpu"):
        pytest.skip("SGLang itself refuses that option on Hopper")
    one("layers.check_stays_stock", format, reason, **options)


@pytest.mark.parametrize(
    "format, arch, native", [("modelopt", "sm_100", "TRT-LLM"), ("modelopt", "sm_90", None), ("int4", "sm_120", None)]
)
def test_auto_yields_to_native_kernels(one, format, arch, native):
    one("layers.check_native", format, arch, native)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_the_engine_generates_before_and_after_an_update(tmp_path_factory, capfd, on_gpu):
    from support import tiny_models

    references, folders = [], []
    for first_seed in 0, 10:
        reference, *checkpoint = tiny_models.qwen3(first_seed=first_seed)
        references.append(reference), folders.append(str(writers.save(tmp_path_factory.mktemp("model"), *checkpoint)))
    with _ranks(1, tmp_path_factory, on_gpu) as rank:
        (results,) = rank("engine.generate", folders, generation.PROMPTS, generation.STEPS)
    assert "Tetrad: routed experts (compressed-tensors checkpoint" in capfd.readouterr().err
    for result, reference in zip(results, references, strict=True):
        generation.assert_follows(result, reference)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_its_layer_as_the_benchmarks_rival(tmp_path_factory, on_gpu):
    with _ranks(1, tmp_path_factory, on_gpu) as rank:
        for scheme in "int4_g32", "nvfp4", "mxfp4 gpt-oss":
            rank("rival.check", scheme)
