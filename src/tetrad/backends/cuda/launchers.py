"""Each operation as a short chain of launches. Scratch is allocated per call, so calls share nothing."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tetrad.activations import Activation
from tetrad.backends.cuda import arguments, programs
from tetrad.packing import PackedWeight
from tetrad.routing import Contiguous, Indexed, Masked, TopK

if TYPE_CHECKING:
    from tetrad.backends.cuda.driver import Launch

_GEMM_THREADS = 384
_COMBINE_THREADS = 128
_NO_GEMM = (0,) * 10
_NO_TOP_K = (0,) * 6


class Wgmma:
    def __init__(self, load: Callable[..., "Launch"], sms: int) -> None:
        self._load, self._sms = load, sms
        self._gemms: dict[tuple[str | None, bool], Launch] = {}
        self._sort, self._plan_blocks, self._plan_counts, self._combine = (
            load(programs.routing(), name) for name in ("sort_routes", "plan_blocks", "plan_counts", "combine")
        )

    def _gemm_kernel(self, activation: str | None = None, gated: bool = False) -> "Launch":
        if (activation, gated) not in self._gemms:
            program = programs.gemm(activation, gated)
            self._gemms[activation, gated] = self._load(program, program.name, programs.GEMM_SHARED_BYTES)
        return self._gemms[activation, gated]

    def align(
        self, top_k: TopK, experts: int, block_m: int, sorted_ids: Tensor, expert_ids: Tensor, padded: Tensor
    ) -> None:
        routes, slots = top_k.ids.numel(), sorted_ids.numel()
        pointers = sorted_ids.data_ptr(), 0, expert_ids.data_ptr(), padded.data_ptr()
        argument = arguments.SORT.pack(*_top_k(top_k, experts), *pointers, routes, block_m, slots)
        self._sort(*self._sort_grid(routes, experts), argument)

    def gemm(
        self, x: Tensor, p: PackedWeight, routing: Indexed | Contiguous | Masked, invariant: bool, out: Tensor
    ) -> None:
        kernel, routes, experts = self._gemm_kernel(), out.shape[0], p.num_experts
        sorted_ids, top_k = 0, 1
        if isinstance(routing, Masked):
            _scratch, (plan,) = _allocate(x, _plan_bytes(experts, routes))
            self._plan_masked(routing, plan)
        else:
            if isinstance(routing, Indexed):
                expert_ids, block_m, top_k = routing.expert_ids, routing.block_m, routing.top_k
                sorted_ids, live = routing.sorted_ids.data_ptr(), routing.num_tokens_padded.data_ptr()
                slots = min(routing.sorted_ids.numel(), expert_ids.numel() * block_m)
            else:
                expert_ids, block_m, live, slots = routing.m_indices, 1, 0, routes
            blocks = -(-slots // block_m)
            _scratch, (plan,) = _allocate(x, _plan_bytes(blocks, slots))
            argument = arguments.BLOCKS.pack(
                plan, expert_ids.data_ptr(), sorted_ids, live, blocks, block_m, slots, routes, experts
            )
            # Each expert may be followed by a run of padding.
            self._plan_blocks(1, _threads(max(2 * experts, blocks // 4)), argument)
        gemm = _gemm(x.data_ptr(), x.stride(0), p, out.data_ptr(), out.stride(0), top_k)
        argument = arguments.GEMM.pack(*gemm, *_NO_GEMM, *_NO_TOP_K, plan, sorted_ids, routes, not invariant, 0, 0, 0)
        kernel(self._sms, _GEMM_THREADS, argument)

    def layer(
        self,
        x: Tensor,
        weights: tuple[PackedWeight, PackedWeight],
        activation: Activation,
        routing: tuple[TopK, Tensor] | Masked,
        invariant: bool,
        out: Tensor,
    ) -> None:
        kernel, (gate_up, down) = self._gemm_kernel(activation.name, activation.gated), weights
        tokens, experts = x.shape[0], down.num_experts

        def gemms(ids: tuple[Any, ...], plan: int, sorted_ids: int, top_k: int, hidden: int, y: int, y_stride: int) -> None:
            first = _gemm(x.data_ptr(), x.stride(0), gate_up, hidden, down.k, top_k)
            second = _gemm(hidden, down.k, down, y, y_stride, 1)
            rest = plan, sorted_ids, tokens * top_k, not invariant, activation.limit, activation.alpha, activation.beta
            kernel(self._sms, _GEMM_THREADS, arguments.GEMM.pack(*first, *second, *ids, *rest))

        if isinstance(routing, Masked):
            _scratch, (plan, hidden) = _allocate(x, _plan_bytes(experts, tokens), tokens * down.k * 2)
            self._plan_masked(routing, plan)
            return gemms(_NO_TOP_K, plan, 0, 1, hidden, out.data_ptr(), out.stride(0))

        ids, top_k = _top_k(routing[0], experts), routing[0].ids.shape[1]
        routes, vectors = tokens * top_k, down.n // 8
        sizes = _plan_bytes(experts, routes), routes * 4, routes * down.k * 2, routes * down.n * 2
        _scratch, (plan, sorted_ids, hidden, y) = _allocate(x, *sizes)
        argument = arguments.SORT.pack(*ids, sorted_ids, plan, 0, 0, routes, 1, routes)
        self._sort(*self._sort_grid(routes, experts), argument)
        gemms(ids, plan, sorted_ids, top_k, hidden, y, down.n)
        argument = arguments.COMBINE.pack(*ids, routing[1].data_ptr(), y, out.data_ptr(), vectors, out.stride(0) // 8)
        self._combine(tokens * -(-vectors // _COMBINE_THREADS), _COMBINE_THREADS, argument)

    def _plan_masked(self, routing: Masked, plan: int) -> None:
        experts = routing.counts.numel()
        argument = arguments.COUNTS.pack(plan, routing.counts.data_ptr(), experts, routing.capacity)
        self._plan_counts(1, _threads(experts), argument)

    def _sort_grid(self, routes: int, experts: int) -> tuple[int, int]:
        # A block places 32 routes at a time, so more blocks are faster, until their counting of all routes fills L2.
        return max(min(-(-routes // 256), 64, self._sms), 1), _threads(max(experts, min(routes, 256), routes // 8))


def _threads(items: int) -> int:
    """One thread per item, in whole warps. Warps that have nothing to do would still slow the others down."""
    return min(max(-(-items // 32), 1) * 32, 1024)


def _plan_bytes(runs: int, slots: int) -> int:
    return arguments.PLAN.size + (runs + slots // programs.MAX_WIDTH) * arguments.CHUNK.size


def _allocate(like: Tensor, *sizes: int) -> tuple[Tensor, list[int]]:
    """One allocation, which the caller keeps until it has launched, and the address of each part."""
    *offsets, last = itertools.accumulate([-(-size // 256) * 256 for size in sizes[:-1]], initial=0)
    scratch = like.new_empty(last + sizes[-1], dtype=torch.uint8)
    base = scratch.data_ptr()
    return scratch, [base + offset for offset in (*offsets, last)]


def _top_k(top_k: TopK, experts: int) -> tuple[Any, ...]:
    ids, expert_map = top_k
    pointer, known = (0, experts) if expert_map is None else (expert_map.data_ptr(), expert_map.numel())
    return ids.data_ptr(), pointer, ids.dtype == torch.int64, known, experts, ids.shape[1]


def _gemm(x: int, x_stride: int, p: PackedWeight, out: int, out_stride: int, top_k: int) -> tuple[Any, ...]:
    return x, p.data.data_ptr(), out, p.data.stride(0), x_stride * 2, out_stride * 2, p.n, p.k, top_k, p.has_bias
