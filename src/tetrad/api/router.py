"""The router of a Mixture-of-Experts block."""

import torch
from torch import Tensor

from tetrad.api import arguments
from tetrad.api.packed_module import PackedModule
from tetrad.runtime import call_cache, operators, prepare
from tetrad.specs import checks
from tetrad.specs.dtypes import FLOATS
from tetrad.specs.limits import MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K
from tetrad.specs.selection import LOGIT_TYPES, SCORES, Chosen, Selection, SelectionTensors


class Router(PackedModule):
    """Chooses each token's experts and their weights, in FP32. Ties go to the lowest id, and NaN ranks last.

    It keeps copies of its tensors. They move with `.to(device)`, and no cast changes them.

    Args:
        weight: [experts, H], or None if only logits will be given.
        top_k: experts for each token.
        bias: [experts], added to `x @ weight.T`. Logits that are given to `select` must already include it.
        score: "softmax", "sigmoid" or "sqrt_softplus", of the logits.
        selection_bias: [experts], added to the scores to rank them. It never enters the weights.
        groups: (count, kept). Only the best `kept` of `count` runs of adjacent experts are chosen from. A run is as
            good as its two best experts together, or without `selection_bias` as its best one.
        renormalize: a token's chosen scores are divided by their sum.
        scale, expert_scale: the weights are then multiplied by this number, and by their entries of this [experts].
    """

    weight: Tensor | None
    bias: Tensor | None
    selection_bias: Tensor | None
    expert_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor | None,
        top_k: int,
        *,
        bias: Tensor | None = None,
        score: str = "softmax",
        selection_bias: Tensor | None = None,
        groups: tuple[int, int] | None = None,
        renormalize: bool = True,
        scale: float = 1.0,
        expert_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._selection = checked_selection(top_k, score, groups, renormalize, scale)
        self.num_experts: int | None = None  # if no tensor shows it, each call's logits do
        self.hidden_size: int | None = None
        device = None
        if weight is not None:
            checks.tensor("weight", weight, LOGIT_TYPES, ("experts", "H"))
            (self.num_experts, self.hidden_size), device = weight.shape, weight.device
            weight = weight.detach().clone(memory_format=torch.contiguous_format)
        elif bias is not None:
            raise ValueError("bias needs a weight; logits that are given must already include it")
        self.register_buffer("weight", weight)

        for name, vector in ("bias", bias), ("selection_bias", selection_bias), ("expert_scale", expert_scale):
            if vector is not None:
                checks.tensor(name, vector, FLOATS, (self.num_experts or "experts",), device)
                self.num_experts, device = len(vector), vector.device
            self.register_buffer(name, None if vector is None else vector.detach().to(torch.float32, copy=True))
        if self.num_experts is not None:
            self._check_count("the router", self.num_experts)

    @property
    def top_k(self) -> int:
        return self._selection.top_k

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, H] -> topk_ids in int32 and topk_weights in FP32, both [T, top_k], with the best expert first."""
        return choose(self._selection, self._from_x(x))

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The same from logits [T, experts], in FP32 or 16 bits. It is one launch."""
        return choose(self._selection, self._from_logits(logits))

    def _from_x(self, x: Tensor) -> SelectionTensors:
        if (weight := self._buffers["weight"]) is None:
            raise ValueError("this Router has no weight, so it needs logits: call select(logits), or give them to MoE")
        checks.tensor("x", x, LOGIT_TYPES, ("tokens", weight.shape[1]), weight.device)
        return self._to_select(logits_of(x, weight), self._buffers["bias"])

    def _from_logits(self, logits: Tensor) -> SelectionTensors:
        checks.tensor("logits", logits, LOGIT_TYPES, ("tokens", self.num_experts or "experts"))
        self._check_count("logits", logits.shape[1])
        for vector in self._buffers.values():  # as attributes they go through a slow __getattr__
            if vector is not None and vector.ndim == 1 and vector.device != logits.device:
                checks.tensor("logits", logits, LOGIT_TYPES, device=vector.device)
        return self._to_select(logits, None)

    def _to_select(self, logits: Tensor, bias: Tensor | None) -> SelectionTensors:
        return SelectionTensors(logits, bias, self._buffers["selection_bias"], self._buffers["expert_scale"])

    def _check_count(self, name: str, experts: int) -> None:
        top_k, groups, kept = self.top_k, self._selection.groups, self._selection.kept_groups
        if not top_k <= experts <= MAX_EXPERTS:
            raise ValueError(f"{name} must have between top_k = {top_k} and {MAX_EXPERTS} experts, got {experts}")
        if experts % groups:
            raise ValueError(f"groups has the count {groups}, which does not divide the {experts} experts of {name}")
        if kept * experts // groups < top_k:
            raise ValueError(f"groups keeps {kept * experts // groups} experts, which is fewer than top_k = {top_k}")
        if kept < groups and groups == experts and self.selection_bias is not None:
            raise ValueError("groups has one expert in each, but with selection_bias each is ranked by its best two")

    def extra_repr(self) -> str:
        settings = {"experts": self.num_experts, "hidden": self.hidden_size} | self._selection._asdict()
        return ", ".join(f"{name}={value}" for name, value in settings.items())


def before_the_choice(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Selection, SelectionTensors]:
    """The checked arguments of `choose`."""
    return router._selection, router._from_x(x) if logits is None else router._from_logits(logits)


def check_count(router: Router, experts: int) -> None:
    """Raises ValueError unless it can choose among so many."""
    router._check_count("logits", experts)


def logits_of(x: Tensor, weight: Tensor) -> Tensor:
    """In FP32."""
    if call_cache.is_plain_eager(x) and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return prepare.logits(x, weight)
    logits: Tensor = operators.trace_logits(x, weight)
    return logits


def choose(selection: Selection, tensors: SelectionTensors) -> tuple[Tensor, Tensor]:
    """For a caller that owns the tensors, and has checked them."""
    logits = tensors.logits
    arguments.check_routes("the router", logits.shape[0] * selection.top_k)
    out = Chosen.empty(logits, selection.top_k)
    select = prepare.select if call_cache.is_plain_eager(logits) else operators.trace_select
    select(selection, tensors._replace(logits=logits.detach()) if logits.requires_grad else tensors, out)
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return out.ids, out.weights
    again = _weights_in_pytorch(selection, tensors, out.ids.long())
    return out.ids, out.weights + (again - again.detach())  # the kernel's bits, with the formula's gradient


def _weights_in_pytorch(selection: Selection, tensors: SelectionTensors, ids: Tensor) -> Tensor:
    logits = tensors.logits.float() if tensors.bias is None else tensors.logits.float() + tensors.bias
    logits, score = logits.masked_fill(logits.isnan(), -torch.inf), SCORES[selection.score]
    # An expert that was not chosen may have a score of 0, where a square root has no derivative.
    scores = score(logits).gather(1, ids) if selection.score == "softmax" else score(logits.gather(1, ids))
    return selection.weights(scores, ids, tensors.expert_scale)


def checked_selection(
    top_k: int, score: str, groups: tuple[int, int] | None, renormalize: bool, scale: float
) -> Selection:
    checks.integer("top_k", top_k, 1, MAX_TOP_K)
    if not isinstance(score, str) or score not in SCORES:
        raise ValueError(f"score must be one of {', '.join(SCORES)}; got {score!r}")
    if groups is not None and (not isinstance(groups, tuple | list) or len(groups) != 2):
        raise TypeError(f"groups must be a pair (count, kept), got {groups!r}")
    count, kept = groups or (1, 1)
    checks.integer("the count in groups", count, 1, MAX_GROUPS)
    checks.integer("the number kept in groups", kept, 1, count)
    checks.instance("renormalize", renormalize, bool)
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale must be a finite FP32 number, got {scale}")
    return Selection(top_k, score, count, kept, renormalize, float(scale))
