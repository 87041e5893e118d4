"""GPU kernels for the expert layers of 4-bit Mixture-of-Experts models."""

from tetrad.api.adapters import Adapters
from tetrad.api.experts import Experts
from tetrad.api.gemms import align, grouped_contiguous, grouped_masked, indexed, linear
from tetrad.api.moe import MoE
from tetrad.api.router import Router
from tetrad.checkpoints.blocks import load_moe
from tetrad.checkpoints.layers import load_experts
from tetrad.formats.rounding import quantize
from tetrad.formats.weight import QuantizedWeight
from tetrad.integrations.transformers import from_pretrained
from tetrad.packing.weight import PackedWeight, pack
from tetrad.specs.version import VERSION

__version__ = VERSION

__all__ = [
    "Adapters",
    "Experts",
    "MoE",
    "PackedWeight",
    "QuantizedWeight",
    "Router",
    "align",
    "from_pretrained",
    "grouped_contiguous",
    "grouped_masked",
    "indexed",
    "linear",
    "load_experts",
    "load_moe",
    "pack",
    "quantize",
]
