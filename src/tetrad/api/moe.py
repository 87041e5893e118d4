"""A whole Mixture-of-Experts block."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tetrad.api.adapters import Adapters
from tetrad.api.experts import Experts, run_from_logits
from tetrad.api.router import Router, before_the_choice
from tetrad.runtime import call_cache, gradients
from tetrad.specs import checks
from tetrad.specs.dtypes import SIXTEEN_BITS
from tetrad.specs.selection import LOGIT_TYPES

# With more tokens, either branch fills the GPU by itself.
_MAX_TOKENS_SIDE_BY_SIDE = 256


class MoE(nn.Module):
    """experts(x, *router(x)) + shared(x).

    Args:
        router: it chooses among the experts of all ranks.
        experts: this rank's.
        shared: any module from [T, H] to [T, H]. On a GPU, for a small batch, it runs beside the other two.
    """

    def __init__(self, router: Router, experts: Experts, shared: nn.Module | None = None) -> None:
        super().__init__()
        checks.instance("router", router, Router)
        checks.instance("experts", experts, Experts)
        checks.instance("shared", shared, nn.Module | None)
        self._all_experts = experts.num_experts if experts.expert_map is None else len(experts.expert_map)
        if router.num_experts not in (None, self._all_experts):
            raise ValueError(
                f"router has {router.num_experts} experts, but experts takes the ids of {self._all_experts}; "
                "one rank's experts need their expert_map"
            )
        if router.hidden_size not in (None, experts.hidden_size):
            raise ValueError(f"router has the hidden size {router.hidden_size}, but experts has {experts.hidden_size}")
        self.router, self.experts, self.shared = router, experts, shared
        self.hidden_size = experts.hidden_size

    @property
    def device(self) -> torch.device:
        return self.experts.device

    def forward(
        self,
        x: Tensor,
        logits: Tensor | None = None,
        out: Tensor | None = None,
        *,
        adapters: Adapters | None = None,
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        """x [T, H] -> [T, H]. `logits` [T, experts] take the place of the router's own. `out` may be `x`.

        `adapters` and `adapter_ids` are for the routed experts.
        """
        checks.tensor("x", x, SIXTEEN_BITS, ("tokens", self.hidden_size), self.device)
        if logits is not None:
            checks.tensor("logits", logits, LOGIT_TYPES, (x.shape[0], self._all_experts), x.device)
        if out is not None:
            checks.tensor("out", out, (x.dtype,), tuple(x.shape), x.device)

        def routed(out: Tensor | None = None) -> Tensor:
            if adapters is None and adapter_ids is None and self._may_join_its_parts(x, logits):
                return run_from_logits(self.experts, x, *before_the_choice(self.router, x, logits), out)
            topk_ids, topk_weights = self.router(x) if logits is None else self.router.select(logits)
            y: Tensor = self.experts(x, topk_ids, topk_weights, out=out, adapters=adapters, adapter_ids=adapter_ids)
            return y

        if (shared := self.shared) is None:
            return routed(out)
        is_small = x.is_cuda and call_cache.is_plain_eager(x) and x.shape[0] <= _MAX_TOKENS_SIDE_BY_SIDE
        if is_small and not (x.requires_grad and torch.is_grad_enabled()):
            return _side_by_side(routed, shared, x, out)
        return _sum(routed(), shared(x), out)

    def _may_join_its_parts(self, x: Tensor, logits: Tensor | None) -> bool:
        """One token's first expert kernel can make the router's choice, unless something must see that on its own."""
        if not call_cache.is_plain_eager(x) or x.shape[0] != 1:
            return False
        if torch.is_grad_enabled() and gradients.requiring_grad((x, logits, *self.router._buffers.values())):
            return False
        return _is_unobserved(self.router, Router) and _is_unobserved(self.experts, Experts)


def _is_unobserved(module: nn.Module, kind: type) -> bool:
    """Whether a call of it is nothing but that class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks
    return type(module) is kind and not hooks and "forward" not in vars(module)


def _side_by_side(routed: Callable[[], Tensor], shared: nn.Module, x: Tensor, out: Tensor | None) -> Tensor:
    """The sum is on the side stream too, so no tensor that was allocated there is used anywhere else."""
    main = torch.cuda.current_stream(x.device)
    side = _side_stream(main)
    side.wait_stream(main)
    try:
        from_routed = routed()
        with torch.cuda.stream(side):
            from_shared = shared(x)
            side.wait_stream(main)
            return _sum(from_routed, from_shared, out)
    finally:
        main.wait_stream(side)


@functools.cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device)


def _sum(routed: Tensor, from_shared: Tensor, out: Tensor | None) -> Tensor:
    checks.tensor("the result of shared", from_shared, LOGIT_TYPES, tuple(routed.shape), routed.device)
    if out is None:
        return routed.add_(from_shared)
    if torch.compiler.is_compiling() or any(each.requires_grad for each in (routed, from_shared, out)):
        return out.copy_(routed.add_(from_shared))  # neither a tracer nor autograd takes every out=
    return torch.add(routed, from_shared, out=out)
