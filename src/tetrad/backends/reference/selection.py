"""A router's choice, by sorting."""

import math

import torch
from torch import Tensor

from tetrad.specs.selection import SCORES, Chosen, Selection, SelectionTensors


def choose(selection: Selection, tensors: SelectionTensors) -> Chosen:
    logits = tensors.logits.float() if tensors.bias is None else tensors.logits.float() + tensors.bias
    is_nan = logits.isnan()
    scores = SCORES[selection.score](logits.masked_fill(is_nan, -math.inf)).masked_fill(is_nan, math.nan)
    biased = tensors.selection_bias is not None
    merits = logits if tensors.selection_bias is None else scores + tensors.selection_bias

    ranking = _best_first(merits)
    if selection.kept_groups < selection.groups:
        is_dropped = ~_in_kept_groups(selection, merits, leaders=2 if biased else 1).gather(1, ranking)
        ranking = ranking.gather(1, is_dropped.int().argsort(stable=True))
    ids = ranking[:, : selection.top_k]
    return Chosen(ids.int(), selection.weights(scores.gather(1, ids), ids, tensors.expert_scale))


def _best_first(merits: Tensor) -> Tensor:
    """Along the last axis. Ties keep their order, and NaN comes last, as it does in an ascending sort."""
    return torch.where(merits.isnan(), math.nan, 0 - merits).argsort(stable=True)


def _in_kept_groups(selection: Selection, merits: Tensor, leaders: int) -> Tensor:
    by_group = merits.unflatten(1, (selection.groups, -1))
    group_merits = by_group.gather(2, _best_first(by_group)[..., :leaders]).sum(dim=2)
    is_kept = _best_first(group_merits).argsort() < selection.kept_groups
    return is_kept.repeat_interleave(by_group.shape[2], dim=1)
