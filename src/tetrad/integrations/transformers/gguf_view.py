"""A GGUF file as transformers' own checkpoint would hold it: its config, its names and its order of rows."""

import re
import warnings

import gguf
import torch
from torch import Tensor

from tetrad.checkpoints.storage import Checkpoint
from tetrad.checkpoints.storage.checkpoint import Contents
from tetrad.integrations.transformers import gguf_models

_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_COLUMNS_REORDERED = "linear_attn.out_proj.weight"  # across its blocks, so it is read as floats


class GgufView:
    """Blocks stay as they are: no block spans two rows."""

    def __init__(self, file: Checkpoint) -> None:
        self._file, self.source, self.unanswered = file, file.source, file.unanswered
        header = gguf_models.Header(file)
        if (architecture := header("model_type")) not in gguf_models.MODELS:
            raise ValueError(
                f"{file.source} has the architecture {architecture!r}, but from_pretrained builds only "
                f"{', '.join(gguf_models.MODELS)} from GGUF; use a safetensors copy, or load_moe for single layers"
            )
        self._model = gguf_models.MODELS[architecture]
        self._config = gguf_models.settings(self._model, header)
        self._in_file = {own: name for name in file.contents.names if (own := self._renamed(name))}
        self.contents = Contents(self._config, self._in_file)
        if header.unread:
            message = f"from_pretrained ignores these settings of {file.source}: {', '.join(sorted(header.unread))}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def shape(self, name: str) -> list[int]:
        return self._file.shape(self._in_file[name])

    def block_type(self, name: str) -> str | None:
        return None if name.endswith(_COLUMNS_REORDERED) else self._file.block_type(self._in_file[name])

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        tensor = self._file.tensor(self._in_file[name], index)
        if name.endswith("shared_expert_gate.weight"):
            return torch.atleast_2d(tensor)
        if self._model.rotates_pairs and re.search(r"\.[qk]_proj\.(weight|bias)$", name):
            return tensor.unflatten(0, (-1, self._config["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
        return self._of_hybrid_model(name, tensor) if self._model.has_linear_attention else tensor

    def _renamed(self, name: str) -> str | None:
        """None for the layers of a multi-token prediction head, which transformers leaves out."""
        prefix, table, own = "", gguf_models.OUTSIDE_LAYERS, name
        if in_layer := _LAYER.fullmatch(name):
            if int(in_layer[1]) >= self._config["num_hidden_layers"]:
                return None
            prefix, table, own = (
                f"model.layers.{in_layer[1]}.",
                {**gguf_models.IN_LAYER, **self._model.in_layer},
                in_layer[2],
            )
        module, _, suffix = own.partition(".")
        if own not in table and module not in table:
            raise ValueError(f"{self.source} has the tensor {name}, for which {self._model.model_type} has no place")
        return prefix + (table[own] if own in table else f"{table[module]}.{suffix}")

    def _of_hybrid_model(self, name: str, tensor: Tensor) -> Tensor:
        """Qwen3.5's norms multiply by 1 + weight, and llama.cpp stores that sum, and -exp(A_log) for A_log."""
        part = name.partition(".linear_attn.")[2]
        if not part:
            return tensor - 1 if name.endswith("norm.weight") else tensor
        value_size = self._config["linear_value_head_dim"]
        key_rows = 2 * self._config["linear_num_key_heads"] * self._config["linear_key_head_dim"]
        if part in ("in_proj_qkv.weight", "conv1d.weight"):
            rows = torch.cat([tensor[:key_rows], self._by_key_head(tensor[key_rows:], value_size)])
            return rows.unsqueeze(1) if part == "conv1d.weight" else rows
        if part == "in_proj_z.weight":
            return self._by_key_head(tensor, value_size)
        if part == "out_proj.weight":
            if kind := self._file.block_type(self._in_file[name]):
                tensor = torch.from_numpy(gguf.quants.dequantize(tensor.numpy(), gguf.GGMLQuantizationType[kind]))
            return self._by_key_head(tensor.T, value_size).T.contiguous()
        if part in ("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"):
            return self._by_key_head(tensor.neg().log() if part == "A_log" else tensor, 1)
        return tensor

    def _by_key_head(self, rows: Tensor, head_rows: int) -> Tensor:
        """llama.cpp lists every key head's first value head first. transformers keeps those of a key head together."""
        return rows.unflatten(0, (-1, self._config["linear_num_key_heads"], head_rows)).transpose(0, 1).flatten(0, 2)
