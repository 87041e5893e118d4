"""Seeded inputs."""

from pathlib import Path

import torch

import tetrad
from tetrad.formats.catalog import SCHEMES

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"

# Pairs of a scheme and an activation type. Each is its own program, and takes seconds to compile or to emulate.
# So machines without a GPU run only those that together reach every branch of the decode and every size of subtile.
BOTH_TYPES = torch.bfloat16, torch.float16
COVERING = [
    *((scheme, torch.bfloat16) for scheme in ("affine4", "iq4", "int8_g16", "int8_g128_zeros_fp16", "int8_row_zeros")),
    *((scheme, torch.float16) for scheme in ("affine4", "int8_g16_zeros_fp16")),
    ("affine8_g16", torch.bfloat16),
    *((scheme, torch.bfloat16) for scheme in ("int4_g32", "int4_g128_zeros", "int4_g32_zeros_fp16", "int4_row")),
    *((scheme, torch.float16) for scheme in ("int4_g64_zeros", "int4_g128_fp16", "int4_row_zeros_fp16")),
    *((scheme, dtype) for scheme in ("mxfp4", "nvfp4") for dtype in BOTH_TYPES),
]
# A GPU runs all, but of INT8's 20 schemes only these and the ones above.
_MORE_INT8 = "int8_g32_fp16", "int8_g64_zeros", "int8_row"
KINDS = [
    (scheme, dtype)
    for scheme in SCHEMES
    for dtype in BOTH_TYPES
    if not scheme.startswith("int8") or scheme in _MORE_INT8 or (scheme, dtype) in COVERING
]


def rng(seed, device="cpu"):
    return {"generator": torch.Generator(device).manual_seed(seed), "device": device}


def weight(experts, n, k, device="cpu", seed=0, scheme="int4_g32"):
    """Scales of either sign where the format has one, sized so that unit inputs give outputs near 1."""
    source, scheme = rng(seed, device), SCHEMES[scheme]
    format = scheme.format.name
    codes = torch.randint(256, (experts, n, k if format.endswith("8") else k // 2), dtype=torch.uint8, **source)
    scales = torch.randn(experts, n, scheme.groups(k), **source) / (4.6 * k**0.5)
    if format == "mxfp4":
        return tetrad.QuantizedWeight(codes, (scales.abs().clamp(min=1e-6).log2() + 128).byte(), format)
    if format == "nvfp4":
        global_scale = (torch.rand(experts, **source) + 0.5) / (100 * k**0.5)
        scales = (scales / global_scale[:, None, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return tetrad.QuantizedWeight(codes, scales, format, global_scale=global_scale)
    levels = 16 if format in ("int4", "affine4") else 256
    zeros = torch.randint(levels, scales.shape, dtype=torch.uint8, **source) if scheme.zeros else None
    offsets = (torch.randn(scales.shape, **source) / (2 * k**0.5)).bfloat16() if "affine" in format else None
    scales = (scales * 16 / levels).to(torch.float16 if scheme.fp16_scales else torch.bfloat16)
    return tetrad.QuantizedWeight(codes, scales, format, zeros, offsets=offsets)


def constant_weight(experts, n, k, value, device="cpu"):
    codes = torch.full((experts, n, k // 2), 0x99, dtype=torch.uint8, device=device)
    return tetrad.QuantizedWeight(codes, torch.full((experts, n, k // 32), value, device=device).bfloat16(), "int4")


def layer_weights(experts, hidden, intermediate, device="cpu", seed=0, scheme="int4_g32"):
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    schemes = scheme.split("+")[0], scheme.split("+")[0], scheme.split("+")[-1]
    return tuple(weight(experts, *shapes[i], device, 3 * seed + i, schemes[i]) for i in range(3))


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
