"""The ways to say which rows go to which expert. Their contents are untrusted: what is out of range is skipped."""

from typing import NamedTuple

from torch import Tensor

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_ROUTES = 1 << 30
MAX_BLOCK_M = 1024
MAX_INPUT_BYTES = 1 << 36  # of the rows that one GEMM reads


class Indexed(NamedTuple):
    """vLLM's form. Route r reads row r // top_k and writes row r."""

    sorted_ids: Tensor
    expert_ids: Tensor
    num_tokens_padded: Tensor
    top_k: int
    block_m: int


class Contiguous(NamedTuple):
    """DeepGEMM's form: the expert of each row, or -1."""

    m_indices: Tensor


class Masked(NamedTuple):
    """DeepEP's low-latency form: expert e owns the first counts[e] of its `capacity` rows."""

    counts: Tensor
    capacity: int


class TopK(NamedTuple):
    """A router's output [tokens, top_k], and the local slot of each id if ids are global."""

    ids: Tensor
    expert_map: Tensor | None


def aligned_slots(routes: int, num_experts: int, block_m: int) -> int:
    """The length of `sorted_ids`, as in vLLM: room for the worst padding."""
    if routes < num_experts:
        return routes * block_m
    return routes + num_experts * (block_m - 1)
