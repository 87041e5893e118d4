"""The ways to say which rows go to which expert. Their contents are untrusted: what is out of range is skipped."""

from typing import NamedTuple

from torch import Tensor

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_ROUTES = 1 << 30
MAX_BLOCK_M = 1024
MAX_INPUT_BYTES = 1 << 36  # of the rows that one GEMM reads

# The forms of a single GEMM, and their routing tensors.
INDEXED = "indexed"  # vLLM's sorted_ids, expert_ids, num_tokens_padded. Route r reads row r // top_k and writes row r.
CONTIGUOUS = "contiguous"  # DeepGEMM's m_indices: the expert of each row, or -1
MASKED = "masked"  # DeepEP's counts: expert e owns the first counts[e] of its equal share of the rows
DENSE = "dense"  # one expert for all rows. In place of routing tensors there is the bias, if any.


class TopK(NamedTuple):
    """A router's output [tokens, top_k], and the local slot of each id if ids are global."""

    ids: Tensor
    expert_map: Tensor | None


def aligned_slots(routes: int, num_experts: int, block_m: int) -> int:
    """The length of `sorted_ids`, as in vLLM: room for the worst padding."""
    if routes < num_experts:
        return routes * block_m
    return routes + num_experts * (block_m - 1)
