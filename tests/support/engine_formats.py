"""The kinds of checkpoint that the plugins of engines are tested on."""

import torch

from support import writers


def _compressed(kind, strategy, group, symmetric=True, inputs=False, bits=4):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "group_size": group, "symmetric": symmetric}
    format = {"int": "pack", "float": "nvfp4-pack" if group == 16 else "mxfp4-pack"}[kind] + "-quantized"
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": weights if inputs else None}
    return "compressed-tensors", {"format": format, "config_groups": {"group_0": scheme}}, writers.compressed_tensors


def _another_down(first, second):
    (name, stated, writer), down = first, second[1]["config_groups"]["group_0"]
    groups = {"group_1": down | {"targets": ["re:.*down_proj"]}} | stated["config_groups"]
    return name, stated | {"config_groups": groups}, writer


def _gptq(group, writer=writers.gptq_v1, bits=4):
    return "auto_gptq", {"bits": bits, "group_size": group, "desc_act": False, "sym": True}, writer


def _auto_round(packing, writer, **settings):
    return "inc", {"bits": 4, "group_size": 128, "packing_format": f"auto_round:{packing}"} | settings, writer


def _plain_mxfp4(w, expert):
    return {"weight": w.codes[expert], "weight_scale": w.scales[expert]}


def _deepseek(suffix):
    """Signed codes, and scales of their own type."""
    return lambda w, e: {"weight": w.codes[e].view(torch.int8), suffix: w.scales[e].view(torch.float8_e8m0fnu)}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_WIDE_DOWN = {f"moe.experts.{expert}.down_proj": {"bits": 8, "group_size": 32} for expert in range(4)}
_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": False}
_QUARK = {"global_quant_config": {"weight": _MX, "input_tensors": _MX | {"is_dynamic": True}}, "exclude": []}
_QUARK |= {
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
}
_MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"moe.experts": {"quant_algo": "NVFP4"}}}
# The scheme, vLLM's name for the quantization, its settings, and how the checkpoint is written.
FORMATS = {
    "int4": ("int4_g32", *_compressed("int", "group", 32)),
    "int4_zeros": ("int4_g128_zeros", *_compressed("int", "group", 128, symmetric=False)),
    "int4_channel": ("int4_row", *_compressed("int", "channel", None)),
    "int8_zeros": ("int8_g128_zeros", *_compressed("int", "group", 128, symmetric=False, bits=8)),
    "gptq_int8": ("int8_g128_fp16", *_gptq(128, bits=8)),
    "int8_down": (
        "int4_g128+int8_row",
        *_another_down(_compressed("int", "group", 128), _compressed("int", "channel", None, bits=8)),
    ),
    "finer_down": (
        "int4_row+int4_g32_zeros",
        *_another_down(_compressed("int", "channel", None), _compressed("int", "group", 32, symmetric=False)),
    ),
    "gptq_int8_down": (
        "int4_g128_fp16+int8_g128_fp16",
        "auto_gptq",
        _gptq(128)[1] | {"dynamic": {r"+:.*\.down_proj": {"bits": 8}}},
        writers.gptq_v1,
    ),
    "auto_round_int8_down": (
        "int4_g128_fp16+int8_g32_fp16",
        *_auto_round("auto_gptq", writers.gptq_v1, extra_config=_WIDE_DOWN),
    ),
    "deepseek_v4": ("mxfp4", "deepseek_v4_fp8", _FP8, _deepseek("weight_scale")),
    "beside_fp8": ("mxfp4", "fp8", _FP8, _deepseek("weight_scale_inv")),  # SGLang's form of it
    "ct_mxfp4": ("mxfp4", *_compressed("float", "group", 32)),
    "ct_nvfp4": ("nvfp4", *_compressed("float", "tensor_group", 16, inputs=True)),
    "gpt_oss": ("mxfp4", "gpt_oss_mxfp4", {}, None),
    "mxfp4": ("mxfp4", "mxfp4", {}, _plain_mxfp4),
    "modelopt": ("nvfp4", "modelopt_fp4", {"quant_algo": "NVFP4"}, writers.modelopt),
    "modelopt_mixed": ("nvfp4", "modelopt_mixed", _MIXED, writers.modelopt),
    "modelopt_w4a16": ("nvfp4", "modelopt_fp4", {"quant_algo": "W4A16_NVFP4"}, writers.modelopt),
    "auto_round": ("int4_g128_fp16", *_auto_round("auto_gptq", writers.gptq_v1)),
    "auto_round_awq": ("int4_g128_zeros_fp16", *_auto_round("auto_awq", writers.awq, sym=False)),
    "auto_round_mxfp4": (
        "mxfp4",
        *_auto_round("llm_compressor", writers.compressed_tensors, data_type="mx_fp", group_size=32),
    ),
    "quark": ("mxfp4", "quark", _QUARK, _plain_mxfp4),
    "wna16": ("int4_g128_fp16", "moe_wna16", _gptq(128)[1] | {"quant_method": "gptq"}, writers.gptq_v1),
    "gptq": ("int4_g128_fp16", *_gptq(128)),
    "gptq_v2_channel": ("int4_row_fp16", *_gptq(-1, writers.gptq_v2)),
    "awq": ("int4_g128_zeros_fp16", "auto_awq", {"bits": 4, "group_size": 128, "zero_point": True}, writers.awq),
}
# Intermediate sizes whose halves cut the smallest group, or a word of codes. In the first, one rank has only zeros.
UNEVEN = [("int4", 32), ("int4", 96), ("int4_channel", 72), ("gptq_v2_channel", 72), ("finer_down", 160)]
UNEVEN += [("mxfp4", 96), ("modelopt", 80), ("ct_nvfp4", 48)]
