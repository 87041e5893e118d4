"""Low-rank terms on a layer's projections, and each token's choice among them."""

from typing import NamedTuple

import torch
from torch import Tensor

ROLES = "gate", "up", "down"


class LowRank(NamedTuple):
    """b @ a is added to an expert's matrix. Both have x's type, and any strides."""

    a: Tensor  # [slots, E, rank, columns]
    b: Tensor  # [slots, E, rows, rank]

    def transposed(self) -> "LowRank":
        return LowRank(self.b.mT, self.a.mT)


class Adaptation(NamedTuple):
    terms: dict[str, LowRank]  # by role. All have as many slots.
    adapter_ids: Tensor | None = None  # [tokens]: each one's slot, or none if that is out of range. By default 0.

    @property
    def slots(self) -> int:
        return next(iter(self.terms.values())).a.shape[0]

    @property
    def experts(self) -> int:
        return next(iter(self.terms.values())).a.shape[1]

    @property
    def largest_rank(self) -> int:
        return max(term.a.shape[2] for term in self.terms.values())

    def to(self, dtype: torch.dtype) -> "Adaptation":
        return Adaptation(
            {role: LowRank(a.to(dtype), b.to(dtype)) for role, (a, b) in self.terms.items()}, self.adapter_ids
        )


NO_ADAPTERS = Adaptation({})
