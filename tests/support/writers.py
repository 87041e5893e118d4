"""Checkpoints in each file format, written from the formats' descriptions without any of Tetrad's code."""

import json

import gguf
import numpy
import torch
from safetensors.torch import save_file

NAMES = "gate_proj", "up_proj", "down_proj"


def nibbles(codes):
    return torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()


def words(values, order=range(8)):
    """Nibble j of each int32 is element order[j] of its eight."""
    eights = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * j for j, source in enumerate(order)).int()


def bits_of(w):
    return 8 if w.format == "int8" else 4


def codes_of(w, e):
    return w.codes[e] if bits_of(w) == 8 else nibbles(w.codes[e])


def own_words(w, values):
    """A byte is two nibbles, the low one first."""
    return words(nibbles(values) if bits_of(w) == 8 else values)


def zeros_of(w, e):
    return torch.full(w.scales.shape[1:], 2 ** (bits_of(w) - 1)) if w.zeros is None else w.zeros[e]


# Each of these gives one expert's tensors by suffix.


def compressed_tensors(w, e):
    tensors = {"weight_packed": w.codes[e], "weight_scale": w.scales[e]}
    if w.format == "nvfp4":
        tensors |= {"weight_global_scale": 1 / w.global_scale[e : e + 1], "input_global_scale": torch.ones(1)}
    if "int" in w.format:
        tensors |= {"weight_packed": own_words(w, codes_of(w, e)), "weight_shape": torch.tensor(w.shape[1:])}
    return tensors if w.zeros is None else tensors | {"weight_zero_point": own_words(w, w.zeros[e].T).T}


def gptq_v2(w, e):
    packed = {"qweight": own_words(w, codes_of(w, e)).T, "qzeros": own_words(w, zeros_of(w, e).T)}
    return packed | {"scales": w.scales[e].T}


def gptq_v1(w, e):
    return gptq_v2(w, e) | {"qzeros": gptq_v2(w, e)["qzeros"] - (0x01010101 if bits_of(w) == 8 else 0x11111111)}


def awq(w, e):
    order = 0, 2, 4, 6, 1, 3, 5, 7
    packed = {"qweight": words(nibbles(w.codes[e]).T, order), "qzeros": words(zeros_of(w, e).T, order)}
    return packed | {"scales": w.scales[e].T}


def modelopt(w, e):
    return {"weight": w.codes[e], "weight_scale": w.scales[e], "weight_scale_2": w.global_scale[e]}


def deepseek(w, e):
    return {"weight": w.codes[e].view(torch.int8), "scale": w.scales[e].view(torch.float8_e8m0fnu)}


def _settings(writer, w):
    group = -1 if w.scales.shape[-1] == 1 else w.group_size
    if writer is compressed_tensors:
        scheme = {"type": "int" if "int" in w.format else "float", "num_bits": bits_of(w), "symmetric": w.zeros is None}
        scheme |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
        return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}
    return {"bits": bits_of(w), "group_size": group} | {
        gptq_v1: {"quant_method": "gptq"},
        gptq_v2: {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
        awq: {"quant_method": "awq", "version": "GEMM"},
        modelopt: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        deepseek: {"quant_method": "fp8"},
    }[writer]


def checkpoint(weights, writer=compressed_tensors, prefix="model.layers.1.mlp", names=NAMES):
    """The config and tensors of a model with a dense layer 0 and these experts in layer 1."""
    config = {"n_routed_experts": len(weights[1].codes), "num_experts_per_tok": 2, "hidden_act": "silu"}
    config["quantization_config"] = _settings(writer, weights[1])
    others = f"{prefix.replace('.1.', '.0.')}.up_proj", f"{prefix}.gate", f"{prefix}.shared_experts.up_proj"
    tensors = {f"{name}.weight": torch.ones(2, 2) for name in others}
    for name, w in zip(names, weights, strict=True):
        for e in range(0 if w is None else len(w.codes)):
            tensors |= {f"{prefix}.experts.{e}.{name}.{suffix}": value for suffix, value in writer(w, e).items()}
    return config, tensors


def block(weights, writer=compressed_tensors):
    """As `checkpoint`, with DeepSeek-V3's router and a shared expert in BF16."""
    (config, tensors), (experts, hidden, intermediate) = checkpoint(weights, writer), weights[2].shape
    config |= {"model_type": "deepseek_v3", "n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    shapes = {"gate.weight": (experts, hidden), "gate.e_score_correction_bias": (experts,)}
    for name in NAMES:
        shapes[f"shared_experts.{name}.weight"] = (hidden, intermediate) if "down" in name else (intermediate, hidden)
    seeded = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        tensors[f"model.layers.1.mlp.{name}"] = (torch.randn(shape, generator=seeded) / 16).bfloat16()
    return config, tensors


def save(folder, config, tensors, shard_of=None):
    """With `shard_of`, a function from tensor name to file name, also writes an index."""
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    shards = {name: shard_of(name) if shard_of else "model.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    if shard_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def gguf_tensors(weights):
    """name -> (array, type or None), for layer 1."""
    tensors = {}
    for name, w in zip(("gate", "up", "down"), weights, strict=True):
        kind, runs, run = {"int4": ("Q4_0", 1, 32), "mxfp4": ("MXFP4", 1, 32), "nvfp4": ("NVFP4", 4, 16)}[w.format]
        values = nibbles(w.codes).unflatten(-1, (-1, runs, 2, run // 2))
        scales = w.scales.view(torch.uint8).view(*values.shape[:3], -1)
        blocks = torch.cat([scales, (values[..., 0, :] + 16 * values[..., 1, :]).flatten(-2).byte()], -1)
        tensors[f"blk.1.ffn_{name}_exps.weight"] = blocks.flatten(2).numpy(), gguf.GGMLQuantizationType[kind]
        if w.global_scale is not None:
            tensors[f"blk.1.ffn_{name}_exps.scale"] = w.global_scale.numpy(), None
    return tensors


# Where a block of each type has its FP16 numbers
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": (), "NVFP4": ()}


def random_blocks(kind, *shape, seed=0):
    """A tensor of this GGUF type and shape, as save_gguf takes it. Its values are about 1 / sqrt(columns)."""
    ggml_type, random = gguf.GGMLQuantizationType[kind], numpy.random.default_rng(seed)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // block_values, block_bytes), dtype=numpy.uint8)

    def set_halves(size):
        scales = size * random.uniform(0.5, 1.5, (*blocks.shape[:-1], 1))
        lowest = {"Q4_1": -8, "Q5_1": -16, "Q4_K": 8, "Q5_K": 16}.get(kind)
        for at, factor in zip(_HALVES.get(kind, (0,)), (1, lowest), strict=False):
            blocks[..., at : at + 2] = (scales * factor).astype(numpy.float16).view(numpy.uint8)

    if kind == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 3
    if kind == "NVFP4":
        blocks[..., :4] = 8 + blocks[..., :4] % 16
    data = blocks.reshape(*shape[:-1], -1)
    set_halves(1)
    set_halves(1 / (gguf.quants.dequantize(data, ggml_type).std() * shape[-1] ** 0.5))
    return data, ggml_type


def save_gguf(path, tensors, architecture="qwen3moe", fields=None, dense_layer=True, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (fields or {}).items():
        adders = {list: writer.add_array, bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        adders[str] = writer.add_string
        adders[type(value)](key, value)
    if dense_layer:
        writer.add_tensor("blk.0.ffn_up.weight", numpy.ones((2, 32), numpy.float32))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
