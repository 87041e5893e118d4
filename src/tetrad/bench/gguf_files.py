"""What Qwen3-30B-A3B's experts cost when they come from a GGUF file: their size, and the time to load a layer."""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy
import torch

from tetrad.bench.cases import QWEN
from tetrad.checkpoints.layers import load_experts

_LAYERS = 48
_EIGHTH = _LAYERS // 8
# llama.cpp's recipes without an importance matrix: the type of gate and up, and by layer that of down.
RECIPES: dict[str, tuple[str, Callable[[int], str]]] = {
    "Q4_K_M": ("Q4_K", lambda i: "Q6_K" if i < _EIGHTH or i >= 7 * _EIGHTH or (i - _EIGHTH) % 3 == 2 else "Q4_K"),
    "Q4_K_S": ("Q4_K", lambda i: "Q5_K" if i < _EIGHTH else "Q4_K"),
    "IQ4_XS": ("IQ4_XS", lambda i: "Q5_K" if i < _EIGHTH else "IQ4_XS"),
    "IQ4_NL": ("IQ4_NL", lambda i: "Q5_K" if i < _EIGHTH else "IQ4_NL"),
}


def measure(device: torch.device) -> dict[str, float]:
    figures = {f"{recipe}: packed bytes over the file's": size_ratio(recipe) for recipe in RECIPES}
    return figures | {"Q4_K_M: seconds to load a layer with a Q6_K down": _load_seconds(device)}


def size_ratio(recipe: str) -> float:
    """For the whole model. One expert of each kind of layer stands for all."""
    first, down_of = RECIPES[recipe]
    downs, packed, stored = [down_of(layer) for layer in range(_LAYERS)], 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for down in set(downs):
            stored += downs.count(down) * _write(path := Path(folder, f"{down}.gguf"), 1, first, down)
            packed += downs.count(down) * sum(each.nbytes for each in load_experts(path, 0, device="cpu").buffers())
    return packed / stored


def _load_seconds(device: torch.device) -> float:
    """The second time, when the file is in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "layer.gguf"), QWEN.experts, "Q4_K", "Q6_K")
        for _ in range(2):
            start = time.perf_counter()
            load_experts(path, 0, device=device).down[0, 0].item()  # which waits for the device
        return time.perf_counter() - start


def _write(path: Path, experts: int, first: str, down: str) -> int:
    """Returns the tensors' bytes. Each is between 16 and 31, so that any two make an ordinary FP16 scale."""
    writer, random, total = gguf.GGUFWriter(path, "qwen3moe"), numpy.random.default_rng(0), 0
    wide, tall = (QWEN.intermediate, QWEN.hidden), (QWEN.hidden, QWEN.intermediate)
    for role, name, (n, k) in ("gate", first, wide), ("up", first, wide), ("down", down, tall):
        kind = gguf.GGMLQuantizationType[name]
        shape = gguf.quant_shape_to_byte_shape((experts, n, k), kind)
        data = random.integers(16, 32, shape, numpy.uint8)
        writer.add_tensor(f"blk.0.ffn_{role}_exps.weight", data, raw_dtype=kind)
        total += math.prod(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return total
