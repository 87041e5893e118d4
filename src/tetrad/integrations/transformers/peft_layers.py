"""PEFT's LoRA wrappers, where their base layer is packed. PEFT knows them by the names of their classes."""

from typing import Any, NoReturn

import torch
from peft.tuners import lora
from torch import Tensor

from tetrad.specs.adapters import LowRank


def _refuse_to_merge(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "An adapter cannot be merged into packed weights. Keep it beside them, or merge it into the 16-bit model and "
        "quantize that."
    )


def _device_and_dtype(base_layer: Any) -> tuple[torch.device, torch.dtype]:
    """Of a packed layer, or while another adapter is injected, of its stand-in."""
    tensor = next(iter([*base_layer.parameters(), *base_layer.buffers()]))
    return tensor.device, getattr(base_layer, "compute_dtype", tensor.dtype)


class Linear(lora.Linear):
    merge = _refuse_to_merge

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, torch.dtype]:
        """Without reading its `.weight`, which would make a 16-bit copy."""
        return _device_and_dtype(base_layer)


class ParamWrapper(lora.ParamWrapper):
    """It hands the factors to the layer, where PEFT's own adds their product to the whole parameter."""

    merge = _refuse_to_merge

    def get_param(self) -> Tensor:
        """PEFT asks it only for its device and type."""
        device, dtype = _device_and_dtype(self.get_base_layer())
        return torch.empty(0, dtype=dtype, device=device)

    def forward(self, x: Tensor, *arguments: Any, terms: dict[str, LowRank] | None = None, **options: Any) -> Any:
        """`terms` are those of the wrapper around this one."""
        self._check_forward_args(x, *arguments, **options)
        options.pop("adapter_names", None)
        active = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.lora_A]
        if active:
            factors = [self.get_delta_factors(name) for name in active]
            left = torch.cat([left * scale for left, _, scale in factors], dim=2)
            right = torch.cat([right for _, right, _ in factors], dim=1)
            terms = (terms or {}) | self.get_base_layer().stock_parameters.terms(self.parameter_name, left, right)
        return self.base_layer(x, *arguments, terms=terms, **options)
