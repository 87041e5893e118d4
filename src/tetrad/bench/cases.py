"""What is measured: layer shapes, batch sizes and routings."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tetrad.formats import inputs


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    scheme: str = "int4_g32"  # as a layer prints it
    gpt_oss: bool = False  # its activation, and biases
    input_format: str | None = None
    shared_width: int = 0  # of its shared expert, which only a whole block has

    @property
    def input_kind(self) -> inputs.InputKind:
        return inputs.kind_named(self.input_format)


EP8 = Shape("Kimi EP8", 48, 7168, 2048, 8)
EP16 = replace(EP8, name="Kimi EP16", experts=24)
EP32 = replace(EP8, name="Kimi EP32", experts=12)
TP8 = Shape("Kimi TP8", 384, 7168, 256, 8, shared_width=256)
QWEN = Shape("Qwen3-30B-A3B", 128, 2048, 768, 8)
SMALL = Shape("small Kimi", 12, 896, 256, 8)
QWEN_36 = Shape("Qwen3.6-35B-A3B", 256, 2048, 512, 8)
MIXTRAL = Shape("Mixtral-8x7B", 8, 4096, 14336, 2)
GPT_OSS = Shape("gpt-oss-120b MXFP4", 128, 2880, 2880, 4, "mxfp4", gpt_oss=True)

MASKED_CAPACITY = 256
ADAPTER_RANK = 16
_SCHEME_NAMES = {"mxfp4": "MXFP4", "nvfp4": "NVFP4", "int4_g128_zeros": "INT4 g128 with zeros"}
_GGUF_NAMES = {"affine4+int8_g16": "Q4_K with a Q6_K down", "affine4": "Q4_K", "iq4": "IQ4_XS"}


def in_scheme(shape: Shape, scheme: str) -> Shape:
    return replace(shape, name=f"{shape.name} {(_SCHEME_NAMES | _GGUF_NAMES)[scheme]}", scheme=scheme)


def in_fp4(shape: Shape, format: str) -> Shape:
    """Both weights and activations."""
    return replace(in_scheme(shape, format), name=f"{shape.name} {_SCHEME_NAMES[format]} W4A4", input_format=format)


def in_fp8(shape: Shape) -> Shape:
    return replace(shape, name=f"{shape.name} W4A8", input_format="fp8")


@dataclass(frozen=True)
class Case:
    shape: Shape
    form: str  # "layer"; the routing form of its two GEMMs: "indexed", "masked" or "contiguous"; or "dense", for up
    size: int  # tokens; for the masked and contiguous forms, rows per expert
    skewed: bool = False
    ranks: int = 1  # the router chooses among this many times the local experts
    block_m: int = 32  # of Tetrad's routing tensors, in the indexed form
    others: tuple[str, ...] = ()  # values of TETRAD_BACKEND to time as well, where they can run
    in_steps: bool = False  # a layer that is timed as a decoding model runs it
    shared: bool = False  # in steps, all of a call's tokens choose the same experts
    start: Literal["ids", "logits", "x"] = "ids"  # what a layer is routed by. From x, it is the whole block.
    adapters: int = 0  # the tokens take turns with this many

    @property
    def grouped(self) -> bool:
        return self.form in ("masked", "contiguous")

    @property
    def expected_rows(self) -> int:
        return self.size * self.shape.experts if self.grouped else self.size * self.shape.top_k // self.ranks

    @property
    def label(self) -> str:
        size = f"{self.size} per expert" if self.grouped else f"{self.size} token{'' if self.size == 1 else 's'}"
        notes = [
            (self.form == "indexed", f"{self.expected_rows} rows"),
            (self.start == "logits", "from logits"),
            (self.start == "x", "whole block"),
            (self.adapters, f"{self.adapters} adapters"),
            (self.in_steps, "in steps"),
            (self.shared, "same experts"),
            (self.skewed, "skewed"),
            (self.ranks > 1, f"{self.ranks * self.shape.experts} global experts"),
            (self.block_m != Case.block_m, f"block_m {self.block_m}"),
        ]
        return ", ".join([f"{self.shape.name} {self.form}", size, *(note for wanted, note in notes if wanted)])

    def top_k_ids(self, generator: torch.Generator) -> Tensor:
        """The top k of normal scores. Skew adds 0.6 times a normal draw per expert."""
        experts, where = self.shape.experts * self.ranks, {"generator": generator, "device": generator.device}
        scores = torch.randn(self.size, experts, **where)  # type: ignore[call-overload]
        if self.skewed:
            scores += 0.6 * torch.randn(experts, **where)  # type: ignore[call-overload]
        ids: Tensor = scores.topk(self.shape.top_k).indices.int()
        return ids


def quick(shape: Shape, on_gpu: bool) -> list[Case]:
    """One layer from decode to prefill, and its GEMMs in each routing form."""
    layers = [Case(shape, "layer", tokens) for tokens in ((1, 20, 128, 512, 2048) if on_gpu else (1, 20, 128))]
    return [*layers, Case(shape, "indexed", 128), Case(shape, "masked", 16), Case(shape, "contiguous", 128)]


GEMM = [
    *(Case(EP8, "indexed", tokens) for tokens in (20, 30, 40, 50, 128, 256, 512, 1024, 2048)),
    *(Case(EP8, "indexed", tokens, skewed=True) for tokens in (50, 256, 1024)),
    *(Case(EP8, "indexed", 256, block_m=block_m) for block_m in (8, 128)),
    *(Case(TP8, "indexed", tokens) for tokens in (1024, 2048, 4096, 8192, 16384)),
    *(Case(shape, "masked", rows) for shape in (EP8, EP16, EP32) for rows in (8, 16, 32, 64)),
    *(Case(shape, "contiguous", rows) for shape in (EP8, EP16) for rows in (128, 256, 512)),
]

LAYER = [
    *(Case(EP8, "layer", tokens) for tokens in (1, 4, 20, 50, 128, 512, 2048)),
    *(Case(EP8, "layer", tokens, skewed=True) for tokens in (50, 256, 1024)),
    *(Case(EP8, "layer", tokens, ranks=8) for tokens in (160, 8192)),
    *(Case(TP8, "layer", tokens) for tokens in (1, 8, 32, 256, 2048, 8192)),
    *(Case(QWEN, "layer", tokens) for tokens in (1, 64, 4096)),
]

# Shapes that no constant was tuned on.
OTHER = [
    Case(shape, "layer", tokens)
    for shape in (Shape("gpt-oss-120b shape", 128, 2880, 2880, 4), QWEN_36, MIXTRAL)
    for tokens in (1, 32, 2048)
]

KIMI_FORMATS = [
    Case(shape, "layer", tokens)
    for shape in (EP8, *(in_scheme(EP8, scheme) for scheme in _SCHEME_NAMES))
    for tokens in (40, 256, 2048)
]
MODELS = [
    Case(shape, "layer", tokens)
    for shape in (GPT_OSS, in_scheme(QWEN_36, "nvfp4"), in_scheme(QWEN_36, "int4_g128_zeros"))
    for tokens in (1, 32, 512, 8192)
]

GGUF = [
    Case(shape, "layer", tokens)
    for shape in (QWEN, *(in_scheme(QWEN, scheme) for scheme in _GGUF_NAMES))
    for tokens in (1, 64, 4096)
]

_MATRICES = [
    Shape(f"NVFP4 K {k}, N {n}", 1, k, n, 1, "nvfp4")
    for k, n in ((5120, 5120), (5120, 17408), (17408, 5120), (5120, 1024))
]
DENSE = [Case(shape, "dense", tokens) for shape in _MATRICES for tokens in (13, 26, 65)]
DENSE_DECODING = [Case(shape, "dense", tokens) for shape in _MATRICES for tokens in (1, 2, 4, 8)]

_DECODING = {TP8: 8, QWEN: 8, in_scheme(QWEN_36, "nvfp4"): 8, GPT_OSS: 4, EP8: 2}  # up to this many tokens
STEPS = [
    Case(shape, "layer", tokens, in_steps=True, shared=shared)
    for shape, most in _DECODING.items()
    for shared, counts in ((False, (1, 2, 4, 8)), (True, (2, 4, 8)))
    for tokens in counts
    if tokens <= most
]
FP8_STEPS = [Case(in_fp8(shape), "layer", 1, in_steps=True) for shape in (TP8, QWEN, EP8)]
# Shapes that the rule for a few tokens was not fitted to.
OTHER_STEPS = [
    Case(shape, "layer", 1, in_steps=True)
    for shape in (
        MIXTRAL,
        Shape("GLM-4.5-Air", 128, 4096, 1408, 8),
        Shape("Qwen3-Next", 512, 2048, 512, 10),
        Shape("Qwen3-235B TP4", 128, 4096, 384, 8),
        Shape("DeepSeek-V2-Lite", 64, 2048, 1408, 6),
    )
]

ROUTED = [
    Case(shape, "layer", tokens, in_steps=True, start=start)
    for shape in (TP8, QWEN)
    for tokens in (1, 2, 4)
    for start in ("ids", "logits", "x")
]
_IN_ENGINES = {EP8: (1, 40, 256, 2048), TP8: (1, 32, 256, 2048, 8192), QWEN: (1, 64, 512, 4096)}
_IN_ENGINES |= {GPT_OSS: (1, 32, 512, 8192), in_scheme(QWEN_36, "nvfp4"): (1, 32, 512, 8192)}
ENGINES = [Case(shape, "layer", tokens, start="logits") for shape, counts in _IN_ENGINES.items() for tokens in counts]
ADAPTERS = [Case(QWEN, "layer", tokens, adapters=4) for tokens in (1, 64, 2048)]
TUNING = Case(QWEN, "layer", 4096)

_OTHERS = "mma", "mma:sm_80", "mma:sm_86", "mma:sm_120", "triton"
BACKENDS = [
    *(Case(EP8, "layer", tokens, others=_OTHERS) for tokens in (1, 20, 30, 40, 50, 256, 2048)),
    *(
        Case(in_scheme(EP8, format), "layer", tokens, others=("mma", "triton"))
        for format in ("mxfp4", "nvfp4")
        for tokens in (40, 256, 2048)
    ),
]
W4A4 = [Case(in_fp4(EP8, format), "layer", tokens) for format in ("mxfp4", "nvfp4") for tokens in (40, 2048)]
FP8 = [
    Case(in_fp8(shape), "layer", tokens) for shape in (EP8, in_scheme(EP8, "mxfp4")) for tokens in (1, 40, 256, 2048)
]
NVFP4_FP8 = [Case(in_fp8(in_scheme(EP8, "nvfp4")), "layer", tokens) for tokens in (256, 2048)]

SUITES = {"gemm": GEMM, "layer": LAYER, "other": OTHER, "formats": KIMI_FORMATS + MODELS}
SUITES |= {"dense": DENSE_DECODING + DENSE, "backends": BACKENDS + W4A4, "fp8": FP8 + NVFP4_FP8, "gguf": GGUF}
SUITES |= {"steps": STEPS + FP8_STEPS + OTHER_STEPS, "routed": ROUTED, "engines": ENGINES, "adapters": ADAPTERS}
