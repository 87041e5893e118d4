"""How a router turns each token's logits into its experts and their weights. docs/api.md has the formula."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tetrad.specs.routing import TopK

# The kernels number them in this order.
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda z: z.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}
LOGIT_TYPES = torch.float32, torch.bfloat16, torch.float16
TINY_SUM = 1e-20  # added to the sum of a token's scores, in case all of them underflow


class Selection(NamedTuple):
    """Everything about it but its tensors."""

    top_k: int
    score: str
    groups: int
    kept_groups: int
    renormalize: bool
    scale: float

    @property
    def score_number(self) -> int:
        return list(SCORES).index(self.score)

    def weights(self, scores: Tensor, ids: Tensor, expert_scale: Tensor | None) -> Tensor:
        """From the scores of the chosen experts."""
        shares = scores / (scores.sum(dim=1, keepdim=True) + TINY_SUM) if self.renormalize else scores
        return shares * self.scale if expert_scale is None else shares * self.scale * expert_scale[ids]


class SelectionTensors(NamedTuple):
    logits: Tensor  # [tokens, experts]
    bias: Tensor | None = None  # these are FP32 [experts]
    selection_bias: Tensor | None = None
    expert_scale: Tensor | None = None


class Chosen(NamedTuple):
    """Each is [tokens, top_k], with a token's best expert first."""

    ids: Tensor  # int32
    weights: Tensor  # FP32

    @staticmethod
    def empty(logits: Tensor, top_k: int) -> "Chosen":
        shape = logits.shape[0], top_k
        return Chosen(logits.new_empty(*shape, dtype=torch.int32), logits.new_empty(*shape, dtype=torch.float32))


class Logits(NamedTuple):
    """A layer's routing while its experts are still to be chosen: SelectionTensors, and the map of a TopK."""

    logits: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None
    expert_scale: Tensor | None
    expert_map: Tensor | None

    @property
    def to_select(self) -> SelectionTensors:
        return SelectionTensors(self.logits, self.bias, self.selection_bias, self.expert_scale)

    def empty_top_k(self, top_k: int) -> TopK:
        return TopK(*Chosen.empty(self.logits, top_k), self.expert_map)
