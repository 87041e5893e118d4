"""The routing forms: the ways to say which rows go to which expert. Each is a tuple of named tensors.

A route is one row's visit to one expert. The tensors' contents are untrusted: what is out of range is skipped.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.specs.sizes import ceil_div


class TopK(NamedTuple):
    """A router's output. Route `token * top_k + slot` reads that token's row, and the results are summed by weight."""

    ids: Tensor  # [tokens, top_k]
    weights: Tensor
    expert_map: Tensor | None = None  # the local expert of each id, if ids are global


class Indexed(NamedTuple):
    """vLLM's: routes sorted by expert, padded to blocks of block_m. Route r reads row r // top_k and writes row r."""

    sorted_ids: Tensor
    expert_ids: Tensor  # one for each block
    num_tokens_padded: Tensor  # how many of sorted_ids are in use

    @staticmethod
    def empty(topk_ids: Tensor, num_experts: int, block_m: int) -> "Indexed":
        slots = aligned_slots(topk_ids.numel(), num_experts, block_m)
        sizes = slots, ceil_div(slots, block_m), 1
        return Indexed(*[topk_ids.new_empty(size, dtype=torch.int32) for size in sizes])


class Contiguous(NamedTuple):
    """DeepGEMM's: each row is one route."""

    m_indices: Tensor  # its expert, or -1


class Masked(NamedTuple):
    """DeepEP's: each expert has an equal share of the rows."""

    counts: Tensor  # how many of them are routes


class Dense(NamedTuple):
    """Every row goes to the one expert that there is."""


GemmRouting = Indexed | Contiguous | Masked | Dense
LayerRouting = TopK | Masked


def aligned_slots(routes: int, num_experts: int, block_m: int) -> int:
    """The length of `sorted_ids`, as in vLLM: room for the worst padding."""
    if routes < num_experts:
        return routes * block_m
    return routes + num_experts * (block_m - 1)
