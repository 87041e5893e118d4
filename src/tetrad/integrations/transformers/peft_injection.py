"""Lets PEFT put LoRA adapters on packed layers, under the same names and shapes as on the 16-bit model.

PEFT looks for nn.Linear modules and for parameters, and would pass packed layers by. So while it injects an adapter,
each is replaced by a stand-in that looks like the stock module and holds no memory. Afterwards the packed layer takes
its place again, inside whatever wrapper PEFT has made, which becomes one of peft_layers.py.
"""

import dataclasses
import functools
from typing import Any

from peft import PeftType
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from tetrad.integrations.transformers import peft_layers
from tetrad.integrations.transformers.modules import PackedExperts, PackedLinear, UnfusedExperts

_INITS_WITHOUT_WEIGHTS = True, False, "gaussian", "orthogonal"


def install() -> None:
    """Models without packed layers are not affected."""
    inject = BaseTuner.inject_adapter

    @functools.wraps(inject)
    def inject_with_stand_ins(tuner: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
        kinds = PackedExperts, UnfusedExperts, PackedLinear
        packed = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
        if not packed:
            return inject(tuner, model, *arguments, **options)
        stand_ins = {}
        for name, module in packed.items():
            model.set_submodule(name, stand_in := _stand_in(module))
            stand_ins[stand_in] = module
        tuner._create_and_replace = functools.partial(_checked_create, tuner._create_and_replace, stand_ins)
        try:
            return inject(tuner, model, *arguments, **options)
        finally:
            del tuner._create_and_replace
            _put_back(model, stand_ins)

    BaseTuner.inject_adapter = inject_with_stand_ins


def _stand_in(packed: Any) -> nn.Module:
    def without_memory(*shape: int) -> nn.Parameter:
        zero = next(packed.buffers()).new_zeros((), dtype=packed.compute_dtype)
        return nn.Parameter(zero.expand(shape), requires_grad=False)

    module: Any
    if isinstance(packed, PackedLinear):
        module = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
        module.weight = without_memory(packed.out_features, packed.in_features)
    else:
        module = nn.Module()
        module.is_transposed = packed.stock_parameters.says_is_transposed
        for name, shape in packed.stock_parameters.shapes.items():
            module.register_parameter(name, without_memory(*shape))
    return module


def _checked_create(
    create: Any, stand_ins: dict[nn.Module, Any], config: Any, adapter: str, target: Any, *others: Any, **options: Any
) -> None:
    packed = stand_ins.get(target.get_base_layer() if isinstance(target, BaseTunerLayer) else target)
    if packed is not None and (reason := _refusal(config, packed, options.get("parameter_name"))):
        raise ValueError(f"cannot put the adapter {adapter!r} on the packed {options.get('current_key')}: {reason}")
    create(config, adapter, target, *others, **options)


def _refusal(config: Any, packed: nn.Module, parameter: str | None) -> str | None:
    if config.peft_type != PeftType.LORA:
        return f"Tetrad supports LoRA, not {config.peft_type.value}"
    variants = ["use_dora", *(each.name for each in dataclasses.fields(config) if each.metadata.get("is_lora_variant"))]
    if chosen := next((name for name in variants if getattr(config, name)), None):
        return f"Tetrad supports plain LoRA, not {chosen}"
    if config.init_lora_weights not in _INITS_WITHOUT_WEIGHTS:
        return f"init_lora_weights={config.init_lora_weights!r} needs the layer's weights"
    if config.bias != "none" and getattr(packed, "has_bias", False):
        return f"its bias is frozen, but the adapter has bias={config.bias!r}"
    if isinstance(packed, PackedLinear):
        return "name it in target_modules, not in target_parameters" if parameter else None
    if isinstance(packed, UnfusedExperts):
        return "it has an activation or a norm that Tetrad's layer lacks"
    return None if hasattr(lora.ParamWrapper, "get_delta_factors") else "this needs PEFT 0.22 or later"


def _put_back(model: nn.Module, stand_ins: dict[nn.Module, Any]) -> None:
    copied = None
    for name, module in list(model.named_modules()):
        if module in stand_ins:
            model.set_submodule(name, stand_ins[module])
            owner, wrapper, _ = name.partition(".original_module")
            if wrapper:  # modules_to_save, which trains a copy
                model.set_submodule(copied := owner, model.get_submodule(owner + wrapper))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) and isinstance(module.get_base_layer(), PackedExperts | PackedLinear):
            module.__class__ = peft_layers.ParamWrapper if isinstance(module, lora.ParamWrapper) else peft_layers.Linear
    if copied is not None:
        raise ValueError(f"modules_to_save names {copied}, whose packed weights cannot be trained; give it an adapter")
