"""Reading one expert's projection, in whichever format its tensors show."""

from dataclasses import dataclass, replace

from torch import Tensor

from tetrad.checkpoints.readers import compressed_tensors, gguf_blocks, gptq, plain_fp4
from tetrad.checkpoints.readers.matrices import Stored
from tetrad.checkpoints.readers.module import RUNS, Module, Settings
from tetrad.checkpoints.storage.checkpoint import Checkpoint
from tetrad.formats import weight as weights
from tetrad.formats.catalog import format_named
from tetrad.formats.weight import QuantizedWeight
from tetrad.specs.dtypes import FLOATS

# Others may rotate or rescale what tensors of the same names hold. "fp8" is what DeepSeek-V4 says.
_METHODS = "compressed-tensors", "gptq", "awq", "auto-round", "auto_round", "modelopt", "mxfp4", "fp8"
_READERS = {"weight_packed": compressed_tensors.read, "qweight": gptq.read, "blocks": plain_fp4.read_blocks}
_INPUT_SCALES = "pre_quant_scale", "input_quantizer._pre_quant_scale"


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
        w = self.weight
        w = replace(w, codes=w.codes[chosen], scales=w.scales[chosen], zeros=_pick(w.zeros, chosen))
        return replace(self, weight=w, bias=_pick(self.bias, chosen))


def _pick(tensor: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def check_settings(checkpoint: Checkpoint) -> None:
    settings, source = Settings.of(checkpoint.contents), checkpoint.source
    if (method := settings.get("quant_method")) and not any(known in str(method).lower() for known in _METHODS):
        raise ValueError(f"{source} has the unsupported quant_method {method!r}. {RUNS}")
    for key in "transform_config", "rotation", "rotation_config", "spinquant_config", "adapter":
        if settings.get(key):
            raise ValueError(f"{source} has a {key}, which Tetrad does not apply; use a copy without one")


def check_rounding(quantize: str | None, group_size: int | None) -> None:
    if quantize is not None:
        format_named(quantize, "quantize")
    elif group_size is not None:
        raise ValueError("group_size needs quantize=; a quantized checkpoint has its own")


def read(module: Module, quantize: str | None, group_size: int | None) -> Projection:
    for suffix in filter(module.has, _INPUT_SCALES):
        module.refuse(suffix, "scales this matrix's input, which Tetrad does not do; use a copy without it")
    suffix = next(filter(module.has, _READERS), "weight")
    stored = _READERS[suffix](module) if suffix in _READERS else _read_weight(module)
    rows = len(stored) if isinstance(stored, Tensor) else stored.weight.shape[0]
    bias = module.tensor("bias", FLOATS, (rows,)) if module.has("bias") else None
    if bias is not None:
        module.check_finite("bias", bias)
    own = slice(None)
    if (half := module.half) is not None:
        own = slice(half, None, 2) if module.interleaved else slice(half * rows // 2, (half + 1) * rows // 2)
    if isinstance(stored, Tensor):
        return Projection(
            module, suffix, _pick(bias, own), _quantized(module, stored[own], quantize, group_size), suffix
        )
    if quantize is not None:
        module.refuse(suffix, f"is already {stored.weight.format}, and is never requantized; leave quantize= out")
    return Projection(module, suffix, bias, *stored).rows(own)


def _read_weight(module: Module) -> Stored | Tensor:
    if not module.has("weight"):  # report the codes as missing, under the name that the other tensors suggest
        codes = "qweight" if module.has("qzeros") else "blocks" if module.has("scales") else "weight_packed"
        module.tensor("weight" if module.has("weight_scale_2") or module.has("scale") else codes)
    if block_type := module.checkpoint.block_type(module.name("weight")):
        return gguf_blocks.read(module, block_type)
    weight = module.tensor("weight", shape=(None, None))
    if weight.dtype not in FLOATS:
        return plain_fp4.read_weight(module)
    return weight * module.number("scale") if module.has("scale") else weight


def _quantized(module: Module, weight: Tensor, format: str | None, group_size: int | None) -> QuantizedWeight:
    if format is None:
        way_out = "pass quantize='int4', 'mxfp4' or 'nvfp4' to round it while loading"
        mixed = ", or if other experts of its layer are quantized, use a copy in which all have 4 bits"
        module.refuse("weight", f"is not quantized; {way_out}{mixed if module.settings else ''}")
    module.check_finite("weight", weight)
    try:
        return weights.quantize(weight, format, group_size)
    except ValueError as error:
        module.refuse("weight", f"cannot be quantized: {error}")
