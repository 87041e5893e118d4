"""GPU kernels for the expert layers of 4-bit Mixture-of-Experts models."""

from tetrad.checkpoints import load_experts
from tetrad.experts import Experts
from tetrad.integrations.transformers import from_pretrained
from tetrad.ops import align, grouped_contiguous, grouped_masked, indexed, linear
from tetrad.packing import PackedWeight, pack
from tetrad.weights import QuantizedWeight, quantize

__version__ = "0.1.0"

__all__ = [
    "Experts",
    "PackedWeight",
    "QuantizedWeight",
    "align",
    "from_pretrained",
    "grouped_contiguous",
    "grouped_masked",
    "indexed",
    "linear",
    "load_experts",
    "pack",
    "quantize",
]
