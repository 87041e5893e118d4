"""Tetrad's selection inside a model's own router modules, which keep their names, classes, tensors and hooks.

Models state how they route only in code. So a copy of each router runs on seeded tensors, and is compared with `Router`
under every setting that its attributes suggest. One that matches none keeps its own forward.
"""

import copy
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tetrad.api import router
from tetrad.integrations.transformers import stock
from tetrad.specs.selection import SCORES, Selection, SelectionTensors

_PROBE_TOKENS = 128
_LOGIT_SPREAD = 2  # of the probe: sigmoid must not saturate, or experts would tie
_BEYOND_ANY_CAP = 1000

Settings = tuple[tuple[str, object], ...]


class Match(NamedTuple):
    """How to compute what a router module returns."""

    selection: Selection
    results: tuple[str, ...]  # "logits", "weights" and "ids", in its order
    rounds_logits: bool  # to x's type
    logit_dtype: torch.dtype  # for an x in the model's type
    selection_bias: str | None  # the name of its tensor. A forward may instead take it as its second argument.


class Routing:
    """A router module's new forward. It reads that module's tensors on each call, so it has no copy to go stale."""

    def __init__(self, module: Any, match: Match) -> None:
        self.module, self.match, self.settings = module, match, _settings(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module, match = self.module, self.match
        if keywords or not self._applies(arguments[0]):
            return type(module).forward(module, *arguments, **keywords)
        x, weight, bias = arguments[0].flatten(0, -2), module.weight, getattr(module, "bias", None)
        if match.rounds_logits:
            logits = functional.linear(x, weight, bias)
        else:
            logits = router.logits_of(x, weight) if bias is None else router.logits_of(x, weight) + bias
        selection_bias = arguments[1] if len(arguments) > 1 else _tensor_named(module, match.selection_bias)
        if selection_bias is not None:
            selection_bias = selection_bias.detach().to(logits.device, torch.float32).view(len(weight))
        ids, weights = router.choose(match.selection, SelectionTensors(logits, selection_bias=selection_bias))
        found = {"logits": logits.to(match.logit_dtype), "weights": weights, "ids": ids.long()}
        return tuple(found[name] for name in match.results)

    def _applies(self, x: Tensor) -> bool:
        """Only the model's own code has a gradient, and knows what a changed attribute or type means."""
        module = self.module
        if torch.is_grad_enabled() and (x.requires_grad or module.weight.requires_grad):
            return False
        if x.itemsize != 2 or (self.match.rounds_logits and x.dtype != module.weight.dtype):
            return False
        return all(getattr(module, name) == value for name, value in self.settings)


def install(model: nn.Module, experts_names: Iterable[str], dtype: torch.dtype) -> None:
    """In the routers beside these experts modules. The model is in eval mode."""
    matches: dict[object, Match | None] = {}
    for name in experts_names:
        for module in model.get_submodule(name.rpartition(".")[0]).children():
            if isinstance(module, nn.Linear) or getattr(module._parameters.get("weight"), "ndim", None) != 2:
                continue
            tensors = tuple((key, each.shape, each.dtype) for key, each in _tensors(module).items())
            if (kind := (type(module), _settings(module), tensors)) not in matches:
                matches[kind] = find_match(module, dtype)
            if match := matches[kind]:
                stock.replace_forward(module, Routing(module, match))


def find_match(module: Any, dtype: torch.dtype) -> Match | None:
    experts, hidden = module.weight.shape
    takes = list(inspect.signature(type(module).forward).parameters)[2:]
    others = {name: each for name, each in _tensors(module).items() if name not in ("weight", "bias")}
    if len(takes) + len(others) > 1 or not all("bias" in name for name in (*takes, *others)):
        return None
    if any(each.numel() != experts for each in others.values()):
        return None

    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(dtype).float()

    seeded = copy.deepcopy(module).cpu().requires_grad_(False)
    x = normal(_PROBE_TOKENS, hidden)
    selection_bias = normal(experts) / 8 - 1  # negative, to show a model that masks groups with 0
    for name, tensor in _tensors(seeded).items():
        values = selection_bias if name in others else normal(*tensor.shape) * _LOGIT_SPREAD / hidden**0.5
        tensor.copy_(values.view_as(tensor))

    def own_forward(rows: Tensor) -> Any:
        return type(module).forward(seeded, rows, *[selection_bias] * len(takes))

    try:
        as_in_the_model = own_forward(x.to(dtype))
    except (RuntimeError, ValueError):  # it takes another kind of input
        return None
    selection_bias = next((_tensors(seeded)[name].float().flatten() for name in others), selection_bias)
    seeded.float()
    logits = functional.linear(x, seeded.weight, getattr(seeded, "bias", None))
    results = _result_names(as_in_the_model, logits.shape)
    if results is None:
        return None
    large = x * _BEYOND_ANY_CAP
    uncapped = functional.linear(large, seeded.weight, getattr(seeded, "bias", None))
    if not torch.allclose(own_forward(large)[results.index("logits")], uncapped, rtol=1e-3, atol=1):
        return None

    found = dict(zip(results, own_forward(x), strict=True))
    wanted = torch.zeros_like(logits).scatter(1, found["ids"], found["weights"])
    for options in _candidates(_settings(module), top_k=found["ids"].shape[1]):
        try:
            candidate = router.Router(None, selection_bias=selection_bias if takes or others else None, **options)
            ids, weights = candidate.select(logits)
        except ValueError:  # these attributes do not mean that, or they are beyond a limit
            continue
        if torch.allclose(torch.zeros_like(logits).scatter(1, ids.long(), weights), wanted, rtol=1e-4, atol=1e-12):
            own = as_in_the_model[results.index("logits")]
            is_rounded = torch.equal(own, own.to(dtype).to(own.dtype))
            return Match(router.checked_selection(**options), results, is_rounded, own.dtype, next(iter(others), None))
    return None


def _result_names(results: Any, logits_shape: torch.Size) -> tuple[str, ...] | None:
    if not isinstance(results, tuple) or not all(isinstance(each, Tensor) and each.ndim == 2 for each in results):
        return None
    names = tuple(
        "ids" if not each.is_floating_point() else "logits" if each.shape == logits_shape else "weights"
        for each in results
    )
    return names if sorted(names) == ["ids", "logits", "weights"] else None


def _candidates(settings: Settings, top_k: int) -> Iterator[dict[str, Any]]:
    scales = [value for name, value in settings if "scal" in name and type(value) in (int, float)]
    group_counts = [value for name, value in settings if "group" in name and type(value) is int]
    every_groups = None, *itertools.permutations(group_counts, 2)
    for score, renormalize, scale, groups in itertools.product(SCORES, (True, False), (1.0, *scales), every_groups):
        yield {"top_k": top_k, "score": score, "groups": groups, "renormalize": renormalize, "scale": scale}


def _settings(module: nn.Module) -> Settings:
    """Its plain attributes, `training` among them."""
    plain = int | float | str | None
    return tuple((name, value) for name, value in vars(module).items() if name[0] != "_" and isinstance(value, plain))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _tensor_named(module: Any, name: str | None) -> Any:
    if name is None:
        return None
    for part in name.split("."):
        module = getattr(module, part)
    return module
