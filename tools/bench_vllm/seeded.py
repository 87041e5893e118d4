"""vLLM's load format "seeded": a checkpoint's tensors, made up on the device from their names, for a config alone.

They pass through the model's own loader, so that every kernel gets the same values.
"""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

GROUP = 32
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": True}
_ONLY_EXPERTS = [r"re:^(?!.*\.mlp\.experts\b).*"]  # what is ignored
_INT4_DEVIATION, _FP4_DEVIATION = 4.6, 2.9  # of uniform codes
_GAIN = 0.5  # of each matrix. It keeps a token's own embedding in the lead, so that tokens go to different experts.
# Rounding often changes the last expert that a token chooses. So that such changes do not pile up over the layers, a
# router gives that expert little weight, and gpt-oss's down makes up for its larger activations.
_ROUTER_GAIN, _GPT_OSS_DOWN_GAIN = 4.0, _GAIN / 4
_ROUTERS = "mlp.gate.weight", "mlp.router.weight"


def write_folder(config_file: Path, folder: Path) -> None:
    """The config, with gpt-oss's experts in MXFP4 and any other's in INT4; and a tokenizer with a word for each id."""
    config = json.loads(config_file.read_text(encoding="utf-8")) | {"dtype": "bfloat16", "tie_word_embeddings": False}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": _ONLY_EXPERTS,
    }
    if config["model_type"] == "gpt_oss":
        config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    # Each word holds its space: vLLM refuses a prompt with more characters than its longest words could make.
    vocabulary = {f"\u2581w{i}": i for i in range(config["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=next(iter(vocabulary))))
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    transformers.TokenizersBackend(tokenizer_object=words).save_pretrained(folder)


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(_tensors(model_config.model, next(model.parameters()).device))


def _tensors(folder: str, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    for name, tensor in shapes.items():
        source = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        if tensor.ndim == 3:
            stack = _mxfp4_stack if config.model_type == "gpt_oss" else _int4_experts
            yield from stack(name, tensor.shape, source)
        elif "norm" in name:
            yield name, torch.ones(tensor.shape, device=device)
        else:
            normal = torch.randn(tensor.shape, generator=source, device=device, dtype=torch.bfloat16)
            yield name, normal * _deviation(name, tensor.shape)


def _deviation(name: str, shape: torch.Size) -> float:
    if "embed" in name:
        return 1.0
    if "bias" in name or len(shape) == 1:
        return 0.01
    return float((_ROUTER_GAIN if name.endswith(_ROUTERS) else _GAIN) / shape[1] ** 0.5)


def _bytes(source: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(256, shape, generator=source, device=source.device, dtype=torch.uint8)


def _int4_experts(name: str, shape: torch.Size, source: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    """From a stack [E, N, K]. Scales of either sign cancel the codes' mean, which is not zero."""
    prefix, _, stack = name.rpartition(".")
    projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    experts, n, k = shape[0], shape[1] // len(projections), shape[2]
    stored_shape = torch.tensor([n, k], device=source.device)
    for projection in projections:
        codes = _bytes(source, experts, n, k // 2).view(torch.int32)
        signs = (_bytes(source, experts, n, k // GROUP) & 2).bfloat16() - 1
        scales = signs * (_GAIN / _INT4_DEVIATION / k**0.5)
        for expert in range(experts):
            own = f"{prefix}.{expert}.{projection}"
            yield f"{own}.weight_packed", codes[expert]
            yield f"{own}.weight_scale", scales[expert]
            yield f"{own}.weight_shape", stored_shape


def _mxfp4_stack(name: str, shape: torch.Size, source: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    """From a stack [E, K, N]."""
    experts, k, n = shape
    gain = _GPT_OSS_DOWN_GAIN if name.endswith("down_proj") else _GAIN
    exponent = 127 + int(torch.tensor(gain / _FP4_DEVIATION / k**0.5).log2().round())
    yield f"{name}_blocks", _bytes(source, experts, n, k // GROUP, GROUP // 2)
    yield f"{name}_scales", torch.full((experts, n, k // GROUP), exponent, dtype=torch.uint8, device=source.device)
