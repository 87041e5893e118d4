"""A GGUF file, or a set of them, as a Checkpoint. Its config is made up from the header, under transformers' names."""

import re
from collections.abc import Collection
from typing import Any

import torch
from gguf import GGUFReader
from torch import Tensor

from tetrad.checkpoints.storage.folders import Folder

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")

# The header does not name the activation. Every other architecture's is SiLU.
_ACTIVATIONS = {
    "gpt-oss": "gpt_oss_swiglu",
    "gemma4": "gelu_tanh",
    "grok": "gelu_tanh",
    "kimi-k3": "situ",
    "nemotron_h_moe": "relu2",
    "smallthinker": "relu",
}


class Gguf:
    def __init__(self, folder: Folder) -> None:
        self.source = folder.source
        readers = [_open(folder, name) for name in _parts(folder)]
        self._tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}

        def field(key: str) -> Any:
            return None if (found := readers[0].get_field(key)) is None else found.contents()

        architecture = str(field("general.architecture"))
        limits = "swiglu_limit" if architecture.startswith("deepseek") else "swiglu_limits"
        self.config = {
            "hidden_act": _ACTIVATIONS.get(architecture, "silu"),
            "num_experts": field(f"{architecture}.expert_count"),
            "num_experts_per_tok": field(f"{architecture}.expert_used_count"),
            limits: field(f"{architecture}.swiglu_clamp_exp"),
        }

    @property
    def names(self) -> Collection[str]:
        return self._tensors

    def shape(self, name: str) -> list[int]:
        return [int(size) for size in reversed(self._tensors[name].shape)]

    def block_type(self, name: str) -> str | None:
        stated = self._tensors[name].tensor_type.name
        return None if stated in ("F32", "F16", "BF16") else stated

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        stored = self._tensors[name]
        tensor = torch.tensor(stored.data if index is None else stored.data[index])
        return tensor.view(torch.bfloat16) if stored.tensor_type.name == "BF16" else tensor


def _parts(folder: Folder) -> list[str]:
    listed = [name for name in ([folder.chosen] if folder.chosen else folder.names(".gguf")) if name]
    listed = [name for name in listed if "mmproj" not in name and "imatrix" not in name] or listed
    if len({_PART.sub("", name) for name in listed}) > 1:
        raise ValueError(f"{folder.source} holds several GGUF models; add one to the source: {', '.join(listed)}")
    if part := _PART.search(listed[0]):
        return [f"{listed[0][: part.start()]}-{i + 1:05}-of-{part[1]}.gguf" for i in range(max(int(part[1]), 1))]
    return listed


def _open(folder: Folder, name: str) -> GGUFReader:
    path = folder.require(name)
    try:
        reader = GGUFReader(path)
    except (ValueError, LookupError, OverflowError) as error:
        problem = "is truncated or corrupt, or newer than the gguf package; fetch it again, or upgrade gguf"
        raise ValueError(f"{name} in {folder.source} {problem} ({error})") from error
    if reader.byte_order != "I":
        raise ValueError(f"{name} in {folder.source} is big-endian; fetch the little-endian file")
    return reader
