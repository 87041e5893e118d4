"""Tetrad's part in transformers' loader: it keeps dense experts from being allocated, and then puts packed ones in."""

import dataclasses
import re
import warnings
from collections import defaultdict
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from tetrad.api.experts import Experts
from tetrad.checkpoints import shares
from tetrad.checkpoints.readers import projections
from tetrad.checkpoints.writer.matrices import storable
from tetrad.formats.rounding import Rounding
from tetrad.formats.weight import QuantizedWeight
from tetrad.integrations.transformers import llama4, stock
from tetrad.integrations.transformers.load_plan import ROUNDED_BYTES_PER_VALUE, LoadPlan
from tetrad.integrations.transformers.modules import PackedExperts, PackedLinear, UnfusedExperts

_RESERVED = "tetrad_reserved"
_CHUNK_VALUES = 1 << 24


class Job:
    """One call of `from_pretrained`. `device` is None if there is a device_map."""

    def __init__(self, plan: LoadPlan, device: torch.device | None, dtype: torch.dtype, modes: dict[str, Any]) -> None:
        self.plan, self.device, self.dtype, self.modes = plan, device, dtype, modes
        self.rounded: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.error: ValueError | None = None  # transformers would replace it with one of its own

    def reserve(self, model: Any) -> None:
        """A stand-in of the packed size takes the place of each dense weight, and shows where device_map puts it."""
        llama4.describe_experts(model)
        for name in *self.plan.experts, *self.plan.linears:
            module = model.get_submodule(name)
            own = [
                each for each, _ in module.named_parameters(recurse=False) if re.search("proj|^weight$|^bias$", each)
            ]
            for each in own:
                _hollow(module, each)
            size = self.plan.packed_bytes(name) if self.device is None else 0
            module.register_buffer(_RESERVED, torch.empty(size, dtype=torch.uint8, device="meta"))
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), _RESERVED}

    def round(self, model: Any, name: str, stack: Tensor, rounding: Rounding) -> None:
        owner, _, parameter = name.rpartition(".")
        module = model.get_submodule(owner)
        if stack.shape != (shape := getattr(module, parameter).shape):
            raise ValueError(f"{name} has shape {list(stack.shape)} in the checkpoint, but {list(shape)} in the model")
        for role, values in stock.split(module, parameter, stack).items():
            parts = values.split(max(_CHUNK_VALUES // values[0].numel(), 1))
            try:
                rounded = [rounding.apply(part.to(self.device or stack.device)) for part in parts]
            except ValueError as error:
                raise ValueError(f"{name} cannot be quantized: {error}") from error
            whole = shares.joined(rounded, torch.cat)
            if whole.global_scale is not None:  # so that a saved copy gives the same bits
                whole = dataclasses.replace(whole, global_scale=storable(whole.global_scale))
            self.rounded[owner][role] = whole
        _hollow(module, parameter)

    def install(self, model: Any) -> None:
        """One module at a time, so that only one is ever held twice."""
        unfused = []
        for name in logging.tqdm([*self.plan.experts, *self.plan.to_quantize, *self.plan.linears], desc="Packing"):
            module = model.get_submodule(name)
            reserved = module._buffers.pop(_RESERVED, None)
            device = self.device or (self.rounded[name]["up"] if reserved is None else reserved).device
            del reserved
            try:
                packed: Any = (self._linear if name in self.plan.linears else self._experts)(name, module, device)
            except ValueError as error:
                raise ValueError(f"cannot pack {name}: {error}") from error
            model.set_submodule(name, packed)
            packed.has_bias = module.bias is not None if name in self.plan.linears else module.has_bias
            packed.packed_parameters = _packed_parameters(module)
            if isinstance(packed, UnfusedExperts):
                unfused.append(type(module).__name__)
        if unfused:
            warnings.warn(
                f"{unfused[0]} has an activation or a norm that Tetrad's fused layer lacks. In {len(unfused)} layers, "
                "its own code runs between separate packed GEMMs, which is slower.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _linear(self, name: str, module: Any, device: torch.device) -> nn.Module:
        read = projections.read(self.plan.linears[name])
        _check_fit(read.weight, module.weight.shape, read.bias, module.bias is not None)
        return PackedLinear(read.weight, read.bias, read.order, device, self.dtype, self.modes)

    def _experts(self, name: str, module: Any, device: torch.device) -> nn.Module:
        if name in self.plan.experts:
            arguments = self.plan.experts[name]()
            _check_fit(arguments["down"], stock.sizes(module), arguments.get("down_bias"), module.has_bias)
            if (arguments["gate"] is not None) != module.has_gate:
                raise ValueError("only one of the model and the checkpoint has a gate projection")
        else:
            arguments = {"gate": None} | self.rounded.pop(name)
            for parameter in stock.matrices(module) if module.has_bias else ():
                biases = stock.split(module, parameter, getattr(module, f"{parameter}_bias").data)
                arguments |= {f"{role}_bias": bias for role, bias in biases.items()}
                _hollow(module, f"{parameter}_bias")
        if (formula := stock.activation_options(module)) is None:
            return UnfusedExperts(module, arguments, device, self.dtype, self.modes)
        experts = Experts(**arguments, **formula, **self.modes, device=device, dtype=self.dtype)
        return PackedExperts(experts, self.dtype, stock.Parameters.of(module))


def _hollow(module: nn.Module, name: str) -> None:
    """Turns a parameter into a plain attribute without memory, which models may still initialize."""
    parameter = getattr(module, name)
    delattr(module, name)
    setattr(module, name, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def _packed_parameters(stock_module: nn.Module) -> int:
    """How many values the parameters had that were made hollow."""
    hollow = [each for each in vars(stock_module).values() if isinstance(each, Tensor) and each.is_meta]
    return sum(each.numel() for each in hollow)


def _check_fit(w: QuantizedWeight, shape: tuple[int, ...], bias: Tensor | None, has_bias: bool) -> None:
    if w.shape != shape:
        raise ValueError(f"the checkpoint has the shape {list(w.shape)}, but the model's config gives {list(shape)}")
    if (has_bias and bias is None) or (not has_bias and bias is not None and bias.any()):  # GPTQ may store zeros
        raise ValueError("only one of the model and the checkpoint has a bias")


current: ContextVar[Job] = ContextVar("job")  # transformers copies and prints a config, so that cannot carry it


@register_quantization_config("tetrad")
class TetradConfig(QuantizationConfigMixin):
    def __init__(
        self, format: str | None = None, group_size: int | None = None, search: bool = False, **_: Any
    ) -> None:
        self.quant_method, self.format, self.group_size, self.search = "tetrad", format, group_size, search


class _Round(ConversionOps):
    """Gets each experts parameter once transformers has assembled it, however the checkpoint stores it."""

    def __init__(self, config: TetradConfig) -> None:
        self.config = config

    def convert(self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        job, config = current.get(), self.config
        for name, value in input_dict.items():
            try:
                stack = value[0] if isinstance(value, list) else value
                job.round(model, name, stack, Rounding(str(config.format), config.group_size, config.search))
            except ValueError as error:
                job.error = job.error or error
                raise
            missing_keys.discard(name)
        return {}


@register_quantizer("tetrad")
class TetradQuantizer(HfQuantizer):
    is_trainable = True  # through adapters
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """The class's own save_pretrained would leave the packed weights out. saving.py has the model's."""
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads part of the model to the CPU or the disk, which packed layers cannot do"
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        current.get().reserve(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, parameter = param_name.rpartition(".")[::2]
        return owner in current.get().plan.to_quantize and parameter in stock.matrices(model.get_submodule(owner))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return ROUNDED_BYTES_PER_VALUE if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Round(self.quantization_config)
