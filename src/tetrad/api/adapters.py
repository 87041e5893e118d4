"""Low-rank adapters for an expert layer."""

from typing import Protocol

import torch
from torch import Tensor, nn

from tetrad.specs import checks
from tetrad.specs.adapters import ROLES, Adaptation, LowRank
from tetrad.specs.dtypes import FLOATS
from tetrad.specs.limits import MAX_EXPERTS, MAX_RANK

Factors = tuple[Tensor, Tensor]


class _Layer(Protocol):
    num_experts: int
    hidden_size: int
    intermediate_size: int

    @property
    def device(self) -> torch.device: ...

    @property
    def gated(self) -> bool: ...


class Adapters(nn.Module):
    """Slots for LoRA adapters of one layer. Each adds B @ A to every expert's gate, up and down.

    Pass it to `Experts` or `MoE` as `adapters=`, with each token's slot as `adapter_ids=`. An empty slot adds nothing.
    Its parameters are `gate_a` [slots, E, rank, H], `gate_b` [slots, E, I, rank], and likewise for up and down. They
    are frozen: call `requires_grad_()` to train them.

    Args:
        experts: the layer, whose sizes and device it takes. It keeps no reference to it.
        slots: adapters that can be in one batch.
        rank: the largest that one of them may have.
        dtype: if it is not that of x, each call converts the parameters.
    """

    def __init__(self, experts: _Layer, slots: int, rank: int, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        if not isinstance(experts, nn.Module) or not hasattr(experts, "gated"):
            raise TypeError(f"experts must be an Experts, got {type(experts).__name__}")
        checks.integer(f"slots, for {experts.num_experts} experts,", slots, 1, MAX_EXPERTS // experts.num_experts)
        checks.integer("rank", rank, 1, MAX_RANK)
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype}")
        self.slots, self.rank, self._roles = slots, rank, ROLES if experts.gated else ROLES[1:]
        for role in self._roles:
            columns, rows = experts.hidden_size, experts.intermediate_size
            columns, rows = (rows, columns) if role == "down" else (columns, rows)
            for name, shape in (f"{role}_a", (rank, columns)), (f"{role}_b", (rows, rank)):
                zeros = torch.zeros(slots, experts.num_experts, *shape, dtype=dtype, device=experts.device)
                self.register_parameter(name, nn.Parameter(zeros, requires_grad=False))

    @torch.no_grad()
    def load(
        self,
        slot: int,
        *,
        gate: Factors | None = None,
        up: Factors | None = None,
        down: Factors | None = None,
        scale: float = 1.0,
    ) -> None:
        """Replace a slot's adapter in place, so that captured CUDA graphs use it. On an error nothing changes.

        Each projection's is a pair (A [E, r, in], B [E, out, r]), or None. `scale`, usually alpha / r, multiplies B.
        """
        checks.integer("slot", slot, 0, self.slots - 1)
        checks.instance("scale", scale, int | float)
        given = {"gate": gate, "up": up, "down": down}
        terms = {role: self._checked(role, pair, scale) for role, pair in given.items() if pair is not None}
        self.unload(slot)
        for role, (a, b) in terms.items():
            own = self._term(role)
            own.a[slot, :, : a.shape[1]], own.b[slot, :, :, : a.shape[1]] = a, b

    @torch.no_grad()
    def unload(self, slot: int) -> None:
        """Empty a slot, in place."""
        checks.integer("slot", slot, 0, self.slots - 1)
        for parameter in self.parameters():
            parameter[slot] = 0

    def extra_repr(self) -> str:
        return f"slots={self.slots}, rank={self.rank}"

    def _term(self, role: str) -> LowRank:
        return LowRank(getattr(self, f"{role}_a"), getattr(self, f"{role}_b"))

    def _checked(self, role: str, pair: Factors, scale: float) -> LowRank:
        """Copies, as they will be stored."""
        if role not in self._roles:
            raise ValueError(f"{role} is given, but the layer has no gate")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{role} must be a pair (A, B), got {type(pair).__name__}")
        (a, b), own = pair, self._term(role)
        checks.tensor(f"A of {role}", a, FLOATS, (own.a.shape[1], "r", own.a.shape[3]))
        checks.integer(f"the rank of {role}", a.shape[1], 1, self.rank)
        checks.tensor(f"B of {role}", b, FLOATS, (*own.b.shape[1:3], a.shape[1]))
        stored = LowRank(a.to(own.a, copy=True), (b.float() * scale).to(own.b))
        if not all(factor.isfinite().all() for factor in stored):
            raise ValueError(f"{role}, with this scale, holds a NaN or an infinity in {own.a.dtype}")
        return stored


def adaptation_of(adapters: Adapters | None, adapter_ids: Tensor | None) -> Adaptation:
    if adapters is None:
        raise ValueError("adapter_ids needs adapters")
    checks.instance("adapters", adapters, Adapters)
    if adapter_ids is None and adapters.slots > 1:
        raise ValueError(f"adapters has {adapters.slots} slots, so adapter_ids must give each token's, or -1")
    return Adaptation({role: adapters._term(role) for role in adapters._roles}, adapter_ids)
