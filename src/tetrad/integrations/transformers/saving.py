"""`save_pretrained` and `num_parameters` for a model whose packed weights are in no state dict."""

import contextlib
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tetrad.checkpoints.writer.tensors import ExpertMatrix, Place, Writer
from tetrad.formats.weight import matrices_of
from tetrad.integrations.transformers.modules import PackedExperts, PackedLinear, UnfusedExperts


class Origins(NamedTuple):
    """Where the source kept each packed module, by its name in the model. A saved copy uses the same names."""

    experts: dict[str, dict[str, list[Place]]]  # by role and expert
    linears: dict[str, str]
    model_types: list[str]


def save_pretrained(
    model: Any,
    origins: Origins,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *arguments: Any,
    **options: Any,
) -> None:
    """The class's own, given the packed weights too. All that can be refused is, before it writes."""
    if getattr(model, "_hf_peft_config_loaded", False):  # it saves only the adapter
        return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *arguments, **options)
    if not options.pop("save_original_format", True):
        raise ValueError("save_original_format=False is not supported: packed weights keep the source's names")
    if os.path.isfile(save_directory):
        raise NotADirectoryError(f"save_directory must be a folder, but {save_directory} is a file")
    writer = Writer(origins.model_types, has_dense_matrices=bool(origins.linears))
    packed = _packed_tensors(model, origins, writer)
    state = dict(model.state_dict() if state_dict is None else state_dict)
    state = {_stock_name(name, origins): tensor for name, tensor in state.items()}
    plain = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))

    quantizer, own_config = model.hf_quantizer, model.config.quantization_config
    model.hf_quantizer, model.config.quantization_config = None, writer.quantization_config(plain)
    try:
        type(model).save_pretrained(
            model, save_directory, is_main_process, plain | packed, *arguments, save_original_format=False, **options
        )
    finally:
        model.hf_quantizer, model.config.quantization_config = quantizer, own_config
    for caveat in writer.caveats:
        warnings.warn(f"Tetrad loads {save_directory}, but {caveat}.", RuntimeWarning, stacklevel=2)


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + sum(getattr(each, "packed_parameters", 0) for each in model.modules())


def _packed_tensors(model: Any, origins: Origins, writer: Writer) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, prefix in origins.linears.items():
        linear = _module(model, name, PackedLinear)
        _check_in_order(name, linear.order)
        tensors |= writer.dense(prefix, linear.packed.unpack(), _bias(linear.bias, linear.has_bias, model.dtype))
    for name, places in origins.experts.items():
        experts = _module(model, name, PackedExperts, UnfusedExperts)
        _check_in_order(name, experts.input_columns)
        by_role = {}
        for role, (stack, biases) in experts.unpack().items():
            biases = _bias(biases, experts.has_bias, model.dtype)
            by_role[role] = [
                ExpertMatrix(place, matrix, None if biases is None else biases[expert])
                for expert, (place, matrix) in enumerate(zip(places[role], matrices_of(stack), strict=True))
            ]
        tensors |= writer.experts(by_role)
    return tensors


def _module(model: nn.Module, name: str, *kinds: type) -> Any:
    module = None
    with contextlib.suppress(AttributeError):
        module = model.get_submodule(name)
    if not isinstance(module, kinds):
        raise ValueError(f"{name} has been replaced or removed since the model was loaded, so it cannot be saved")
    return module


def _check_in_order(name: str, columns: Tensor | None) -> None:
    if columns is not None:
        raise ValueError(
            f"{name} has shuffled groups (g_idx), which compressed-tensors no longer holds; keep the source"
        )


def _bias(values: Tensor | None, is_the_models: bool, dtype: torch.dtype) -> Tensor | None:
    """In the model's type where that is exact. GPTQ stores zeros for a model that has no bias."""
    if values is None or not is_the_models:
        return None
    return values.to(dtype) if torch.equal(values.to(dtype).float(), values) else values


def _stock_name(name: str, origins: Origins) -> str:
    """UnfusedExperts keeps the model's own module, with any norm that it has, one level down."""
    owner, found, rest = name.partition(".original.")
    return f"{owner}.{rest}" if found and owner in origins.experts else name
