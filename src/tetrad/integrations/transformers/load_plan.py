"""Which of a checkpoint's tensors Tetrad packs, for which modules, and which are left to transformers."""

import contextlib
import functools
import itertools
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tetrad.checkpoints import architectures, shares
from tetrad.checkpoints import names as tensor_names
from tetrad.checkpoints.readers import methods, projections, wide
from tetrad.checkpoints.readers.module import Module
from tetrad.checkpoints.storage import Checkpoint, Safetensors
from tetrad.checkpoints.writer.tensors import Place
from tetrad.formats.rounding import Rounding
from tetrad.formats.weight import encoded_of
from tetrad.integrations.transformers import llama4, stock
from tetrad.integrations.transformers.saving import Origins
from tetrad.specs.dtypes import FLOATS

_QUANTIZED_EXPERTS = re.compile(r"[._](weight_packed|qweight|blocks|scales?|scale_inv)$")
ROUNDED_BYTES_PER_VALUE = 0.58  # of the largest format that Tetrad rounds to


class LoadPlan:
    """Made from an empty model, so that a checkpoint which does not fit is refused before anything is loaded.

    Attributes:
        experts: by module name, a function that reads the arguments of `Experts`.
        linears: by module name, where the matrix is.
        to_quantize: the names of the experts modules that transformers reads and Tetrad then rounds.
        tensors: the state dict for transformers. Its values are mapped from the files.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        key_mapping: dict[str, str] | None,
        dtype: torch.dtype,
        rounding: Rounding | None,
    ) -> None:
        self._checkpoint, self._model, self._rounding = checkpoint, model, rounding
        self._is_gguf = not isinstance(checkpoint, Safetensors)  # then transformers can read no experts
        self._conversions = get_model_conversion_mapping(model, key_mapping)
        self._state = model.state_dict()
        self.experts: dict[str, Callable[[], dict[str, Any]]] = {}
        self._modules: dict[str, list[Module]] = {}
        self._places: dict[str, dict[str, list[Place]]] = {}
        self.linears: dict[str, Module] = {}
        methods.check(checkpoint)
        llama4.describe_experts(model)
        modules = {name: module for name, module in model.named_modules() if stock.is_experts(module)}
        if not modules:
            raise ValueError(f"{type(model).__name__} has no routed experts that use transformers' experts interface")
        packed = self._find_experts(modules)
        self.tensors = {name: checkpoint.tensor(name) for name in checkpoint.contents.names if name not in packed}
        self._find_linears(dtype)
        plain = [name for name in modules if name not in self.experts]
        self.to_quantize = plain if rounding else []
        if rounding and not plain and not any(map(projections.is_plain, itertools.chain(*self._modules.values()))):
            raise ValueError(f"{checkpoint.source} is already quantized, and is never requantized; leave quantize= out")
        if not rounding and not self.experts:
            raise ValueError(
                f"the experts of {checkpoint.source} are not quantized; "
                "pass quantize='int4', 'mxfp4' or 'nvfp4' to round them while loading"
            )
        if plain and not rounding:
            _warn(
                plain, "are not quantized in the checkpoint, and keep transformers' kernels; quantize= packs them too"
            )
        if rounding:
            for name in plain:
                _check_groups(name, modules[name], rounding)

    def packed_bytes(self, name: str) -> int:
        """About those of an experts module or a linear layer, for device_map."""
        module = self._model.get_submodule(name)
        values = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        sources = [self.linears[name]] if name in self.linears else self._modules[name]
        one_of_each = sources[:: max(len(sources) // 3, 1)]  # gate, up and down
        with torch.device("cpu"):  # transformers asks while it builds the model on the meta device
            return int(values * statistics.mean(map(_bytes_per_value, one_of_each)))

    def origins(self) -> Origins:
        """Experts whose names only transformers knows are saved under the model's."""
        experts = dict(self._places)
        for name in (name for name in self.to_quantize if name not in experts):
            module = self._model.get_submodule(name)
            stacks = dict.fromkeys(("gate", "up") if module.has_gate else ("up",), stock.matrices(module)[0])
            experts[name] = {
                role: [Place(f"{name}.{stack}", expert) for expert in range(stock.sizes(module)[0])]
                for role, stack in (stacks | {"down": "down_proj"}).items()
            }
        experts = {name: experts[name] for name in (*self.experts, *self.to_quantize)}
        linears = {name: module.prefix for name, module in self.linears.items()}
        return Origins(experts, linears, architectures.model_types(self._checkpoint.contents))

    def _renamed(self, name: str) -> tuple[str, bool]:
        """transformers' name for a tensor, and whether it would also rearrange its values."""
        kinds = (
            [each for each in self._conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        renamed, converter = rename_source_key(name, *kinds, self._model.base_model_prefix, self._state)
        return (name, False) if renamed not in self._state and name in self._state else (renamed, converter is not None)

    def _block(self, name: str) -> str:
        """The decoder layer that a name lies in, without the base model's prefix."""
        found = re.match(r".*?\b(layers|blocks)\.\d+\.", name)
        return re.sub(rf"^({self._model.base_model_prefix}\.)*", "", found[0] if found else name)

    def _find_experts(self, modules: dict[str, nn.Module]) -> set[str]:
        """Returns their tensors' names. It goes by layer, because writers differ in what they call the rest."""
        contents = self._checkpoint.contents
        groups: defaultdict[tuple[str, int], dict[str, tensor_names.Found]] = defaultdict(dict)
        for layer, in_layer in tensor_names.by_layer(contents).items():
            for found in in_layer.tensors:
                groups[re.sub(r"(\d+\.)?\w+$", "", found.prefix), layer][found.name] = found
        packed: set[str] = set()
        for (_, layer), names in groups.items():
            if self._is_gguf or any(map(_QUANTIZED_EXPERTS.search, names)):
                packed |= names.keys()
                for name, sources in self._sources(modules, layer, names).items():
                    self._check_is_quantized(sources)
                    self._modules[name] = list(itertools.chain(*sources.values()))
                    self.experts[name] = functools.partial(_read, sources, self._rounding)
            elif self._rounding:
                with contextlib.suppress(ValueError):  # transformers reads these, and their names serve only to save
                    self._sources(modules, layer, names)
        return packed

    def _sources(
        self, modules: dict[str, Any], layer: int, names: dict[str, tensor_names.Found]
    ) -> dict[str, dict[str, list[Module]]]:
        """By module, role and expert. A model that has experts for text and for vision has two modules in a layer."""
        block = self._block(self._renamed(next(iter(names)))[0])
        own = {name: module for name, module in modules.items() if self._block(name) == block}
        if not own:  # a layer that this class leaves out, such as a multi-token prediction head
            return {}
        architecture = architectures.identify(self._checkpoint.contents, names)
        has_gate = next(iter(own.values())).has_gate
        sources = tensor_names.find_projections(self._checkpoint, layer, list(names.values()), architecture, has_gate)
        if len(sources["up"]) != (count := sum(stock.sizes(module)[0] for module in own.values())):
            raise ValueError(
                f"the model has {count} experts in {block[:-1]}, but the checkpoint has {len(sources['up'])}"
            )
        by_module, start = {}, 0
        for name, module in own.items():
            chosen = slice(start, start := start + stock.sizes(module)[0])
            by_module[name] = {role: each[chosen] for role, each in sources.items()}
            self._places[name] = {
                role: [Place(each.prefix, each.index) for each in every] for role, every in by_module[name].items()
            }
        return by_module

    def _check_is_quantized(self, sources: dict[str, list[Module]]) -> None:
        """Or is to be rounded. Reading a plain matrix without `quantize` raises."""
        for module in itertools.chain(*sources.values()) if self._rounding is None else ():
            if projections.is_plain(module):
                projections.read(module)

    def _find_linears(self, dtype: torch.dtype) -> None:
        by_module = defaultdict(list)
        for name in self.tensors:
            by_module[name.rpartition(".")[0]].append(name)
        expanded, fp8, tied = [], [], self._model.all_tied_weights_keys
        for prefix, names in by_module.items():
            module, weight = Module(self._checkpoint, prefix), self.tensors.get(f"{prefix}.weight")
            coded = weight is not None and weight.dtype not in FLOATS and weight.element_size() == 1
            if not (coded or module.has("weight_packed") or module.has("qweight")):
                continue
            target, rearranged = self._renamed(f"{prefix}.weight")
            owner = self._model.get_submodule(target.rpartition(".")[0]) if target in self._state else None
            bias = self.tensors.get(f"{prefix}.bias")
            for name in names:
                del self.tensors[name]
            if owner is None:
                continue
            if weight is not None and weight.dtype in wide.FP8_TYPES:
                self.tensors[f"{prefix}.weight"] = wide.from_fp8(module).to(dtype)
                fp8.append(prefix)
            elif type(owner) is nn.Linear and not rearranged and target not in (*tied, *tied.values()):
                self.linears[target.rpartition(".")[0]] = module
                continue
            else:
                read = projections.read(module)
                values = read.weight.dequantize(dtype)
                self.tensors[f"{prefix}.weight"] = values if read.order is None else values[:, read.order.argsort()]
                expanded.append(prefix)
            if bias is not None:
                self.tensors[f"{prefix}.bias"] = bias
        if fp8:
            _warn(fp8, f"are FP8, which Tetrad does not run, and are held as {dtype}")
        if expanded:
            _warn(expanded, f"are not plain linear layers in transformers, so they are held as {dtype}, not packed")


def _check_groups(name: str, module: nn.Module, rounding: Rounding) -> None:
    try:
        for k in stock.sizes(module)[1:]:
            rounding.group_for(k)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from error


def _bytes_per_value(module: Module) -> float:
    if projections.is_plain(module):
        return ROUNDED_BYTES_PER_VALUE
    w = projections.read(module).weight
    return sum(tensor.nbytes for tensor in encoded_of(w) if tensor is not None) / w.shape.numel()


def _read(sources: dict[str, list[Module]], rounding: Rounding | None) -> dict[str, Any]:
    return shares.assemble(projections.read_layer(sources, rounding), (0, 1))


def _warn(names: list[str], what: str) -> None:
    warnings.warn(f"{len(names)} modules, such as {names[0]}, {what}.", RuntimeWarning, stacklevel=1)
