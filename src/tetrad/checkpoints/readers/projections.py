"""Reading one expert's projection, in whichever format its tensors show."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tetrad.checkpoints.readers import compressed_tensors, gguf_blocks, gptq, plain_fp4, wide
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import RUNS, Module
from tetrad.formats.catalog import ROUNDED_FORMATS
from tetrad.formats.rounding import Rounding
from tetrad.formats.weight import QuantizedWeight, encoded_of, with_encoded
from tetrad.specs.dtypes import FLOATS

_READERS = {"weight_packed": compressed_tensors.read, "qweight": gptq.read, "blocks": plain_fp4.read_blocks}
_INPUT_STEPS = {"pre_quant_scale": "scales", "input_quantizer._pre_quant_scale": "scales", "input_rotation": "rotates"}


@dataclass(frozen=True)
class Projection:
    module: Module
    suffix: str  # of the codes
    bias: Tensor | None
    weight: QuantizedWeight  # these are Stored's
    scales_suffix: str
    order: Tensor | None = None
    unstated_groups: bool = False

    def rows(self, chosen: slice | Tensor) -> "Projection":
        w = with_encoded(self.weight, encoded_of(self.weight).map(lambda tensor: tensor[chosen]))
        return replace(self, weight=w, bias=_pick(self.bias, chosen))


def _pick(tensor: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def read(module: Module, rounding: Rounding | None = None) -> Projection:
    """`rounding` is for one that is not quantized."""
    for suffix in filter(module.has, _INPUT_STEPS):
        step = f"{_INPUT_STEPS[suffix]} this matrix's input"
        module.refuse(suffix, f"{step}, which Tetrad does not do; use a copy without it")
    suffix = next(filter(module.has, _READERS), "weight")
    stored = _READERS[suffix](module) if suffix in _READERS else _read_weight(module)
    rows = len(stored) if isinstance(stored, Tensor) else stored.weight.shape[0]
    bias = module.tensor("bias", FLOATS, (rows,)) if module.has("bias") else None
    if bias is not None:
        module.check_finite("bias", bias)
    own = module.own_rows(rows)
    if isinstance(stored, Tensor):
        return Projection(module, suffix, _pick(bias, own), _quantized(module, stored[own], rounding), suffix)
    return Projection(module, suffix, bias, *stored).rows(own)


def read_layer(modules: dict[str, list[Module]], rounding: Rounding | None) -> dict[str, list[Projection]]:
    """By role. Experts that were left unquantized beside others take those others' groups and type of scales."""
    every = [module for own in modules.values() for module in own]
    found = {module: read(module) for module in every if rounding is None or not is_plain(module)}
    like = next((each for each in found.values() if each.weight.format in ROUNDED_FORMATS), None)
    if like is not None and rounding is not None and len(found) < len(every):
        if like.weight.format != rounding.format:
            way_out = f"pass quantize={like.weight.format!r} for the others"
            like.module.refuse(
                like.suffix, f"is {like.weight.format}, and a layer's experts have one format; {way_out}"
            )
        own_groups = -1 if like.weight.scales.shape[-1] == 1 else like.weight.group_size
        rounding = rounding._replace(group_size=rounding.group_size or own_groups)
    for module in (each for each in every if each not in found):
        found[module] = rounded = read(module, rounding)
        if like is not None:
            scales = rounded.weight.scales.to(like.weight.scales.dtype)
            found[module] = replace(rounded, weight=replace(rounded.weight, scales=scales))
    return {role: [found[module] for module in own] for role, own in modules.items()}


def is_plain(module: Module) -> bool:
    """Whether its matrix is stored as floats of 16 bits or more."""
    if not module.has("weight") or module.checkpoint.block_type(module.name("weight")):
        return False
    return module.tensor("weight").dtype in FLOATS


def _read_weight(module: Module) -> Stored | Tensor:
    if not module.has("weight"):  # report the codes as missing, under the name that the other tensors suggest
        codes = "qweight" if module.has("qzeros") else "blocks" if module.has("scales") else "weight_packed"
        module.tensor("weight" if module.has("weight_scale_2") or module.has("scale") else codes)
    if block_type := module.checkpoint.block_type(module.name("weight")):
        return gguf_blocks.read(module, block_type)
    weight = module.tensor("weight", shape=(None, None))
    if weight.dtype == torch.int8 and module.has("weight_scale") and module.tensor("weight_scale").dtype in FLOATS:
        return compressed_tensors.read_bytes(module)
    if weight.dtype in wide.FP8_TYPES:
        module.refuse("weight", f"is FP8 ({weight.dtype}). {RUNS}")
    if weight.dtype not in FLOATS:
        return plain_fp4.read_weight(module)
    return weight * module.number("scale") if module.has("scale") else weight


def _quantized(module: Module, weight: Tensor, rounding: Rounding | None) -> QuantizedWeight:
    if rounding is None:
        which = "quantize= with the other experts' format" if module.settings else "quantize='int4', 'mxfp4' or 'nvfp4'"
        module.refuse("weight", f"is not quantized; pass {which} to round it while loading")
    module.check_finite("weight", weight)
    try:
        return rounding.apply(weight)
    except ValueError as error:
        module.refuse("weight", f"cannot be quantized: {error}")
