"""Seeded inputs."""

from pathlib import Path

import torch

import tetrad
from tetrad.formats.catalog import SCHEMES

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"

# Pairs of a scheme and an activation type. Each is its own program, and takes seconds to compile or to emulate.
# So machines without a GPU run only those that together reach every branch of the decode and every size of subtile.
KINDS = [(scheme, dtype) for scheme in SCHEMES for dtype in (torch.bfloat16, torch.float16)]
COVERING = [
    *((scheme, torch.bfloat16) for scheme in ("int4_g32", "int4_g128_zeros", "int4_g32_zeros_fp16", "int4_row")),
    *((scheme, torch.float16) for scheme in ("int4_g64_zeros", "int4_g128_fp16", "int4_row_zeros_fp16")),
    *((scheme, dtype) for scheme, dtype in KINDS if "fp4" in scheme),
]


def rng(seed, device="cpu"):
    return {"generator": torch.Generator(device).manual_seed(seed), "device": device}


def weight(experts, n, k, device="cpu", seed=0, scheme="int4_g32"):
    """Scales of either sign where the format has one, sized so that unit inputs give outputs near 1."""
    source, scheme = rng(seed, device), SCHEMES[scheme]
    format = scheme.format.name
    codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, **source)
    scales = torch.randn(experts, n, scheme.groups(k), **source) / (4.6 * k**0.5)
    if format == "mxfp4":
        return tetrad.QuantizedWeight(codes, (scales.abs().clamp(min=1e-6).log2() + 128).byte(), format)
    if format == "nvfp4":
        global_scale = (torch.rand(experts, **source) + 0.5) / (100 * k**0.5)
        scales = (scales / global_scale[:, None, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return tetrad.QuantizedWeight(codes, scales, format, global_scale=global_scale)
    zeros = torch.randint(16, scales.shape, dtype=torch.uint8, **source) if scheme.zeros else None
    return tetrad.QuantizedWeight(codes, scales.half() if scheme.fp16_scales else scales.bfloat16(), format, zeros)


def constant_weight(experts, n, k, value, device="cpu"):
    codes = torch.full((experts, n, k // 2), 0x99, dtype=torch.uint8, device=device)
    return tetrad.QuantizedWeight(codes, torch.full((experts, n, k // 32), value, device=device).bfloat16(), "int4")


def layer_weights(experts, hidden, intermediate, device="cpu", seed=0, scheme="int4_g32"):
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return tuple(weight(experts, n, k, device, 3 * seed + i, scheme) for i, (n, k) in enumerate(shapes))


def rows(*shape, device="cpu", seed=0, dtype=torch.bfloat16):
    return torch.randn(*shape, **rng(1000 + seed, device)).to(dtype)


def routing(tokens, experts, top_k, device="cpu", seed=0):
    source = rng(2000 + seed, device)
    ids = torch.randn(tokens, experts, **source).topk(top_k).indices.int()
    return ids, torch.rand(tokens, top_k, **source) + 0.1


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def masked_experts(counts, capacity):
    """The expert of each row of the masked form, or -1."""
    experts = torch.arange(len(counts), device=counts.device)[:, None]
    return torch.where(torch.arange(capacity, device=counts.device) < counts[:, None], experts, -1)
