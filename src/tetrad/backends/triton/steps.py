"""The steps of which the operations consist: sorting routes into chunks, and one GEMM with its quantization."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.operations import VECTOR
from tetrad.backends.scratch import Region, ScratchLayout
from tetrad.backends.triton import activations, programs
from tetrad.backends.triton.device import Argument, Gpu
from tetrad.formats.inputs import InputKind
from tetrad.packing.layout import Layout
from tetrad.packing.orders import block_scaled
from tetrad.specs.activations import Activation
from tetrad.specs.routing import Contiguous, Indexed, Masked, TopK
from tetrad.specs.sizes import ceil_div, round_up

# The mean routes per expert up to which a chunk is this wide. Each further chunk decodes the weights again.
_MEAN_ROUTES = {16: 14, 64: 56}
_MASKED_SLACK = 8  # a dispatcher's capacity is for the worst case: about this many times the mean


class Chunks(NamedTuple):
    """How a call's routes are cut: each chunk has one expert."""

    routes: int
    width: int
    most: int

    @staticmethod
    def of(routes: int, experts: int, width: int, items: int | None = None) -> "Chunks":
        """`items` is the length of the routing's list, if that is not `routes`."""
        items = routes if items is None else items
        return Chunks(routes, width, (items + min(items, experts) * (width - 1)) // width)


def choose_width(widths: tuple[int, ...], routes: int, experts: int, masked: bool) -> int:
    mean = routes / experts / (_MASKED_SLACK if masked else 1)
    return next((width for width in widths[:-1] if mean <= _MEAN_ROUTES[width]), widths[-1])


class Scratch(ScratchLayout):
    """The sort's tensors, and room for the quantized input of any one of some GEMMs, given as (rows, weights)."""

    def __init__(self, experts: int, chunks: Chunks | None, kind: InputKind, *gemms: tuple[int, Layout]) -> None:
        count, width = (0, 0) if chunks is None else (chunks.most, chunks.width)
        self.totals = self._add(4 * experts)
        self.sorted_ids = self._add(4 * count * width)
        self.expert_ids = self._add(4 * count)
        self.live_slots = self._add(4)
        quantized = [(rows, _fp4_columns(weights.k), weights.scheme) for rows, weights in gemms if kind.quantizes]
        self.codes = self._add(max((rows * k // 2 for rows, k, _ in quantized), default=0))
        self.scales = self._add(max((rows * scheme.groups(k) for rows, k, scheme in quantized), default=0))
        self.token_scales = self._add(max((4 * rows for rows, _, _ in quantized), default=0))


class Memory:
    """One call's scratch."""

    def __init__(self, layout: Scratch, like: Tensor, workspace: Tensor | None = None) -> None:
        self.layout = layout
        if workspace is None:
            workspace = like.new_empty(layout.total, dtype=torch.uint8)
        self._bytes = workspace.view(-1).view(torch.uint8)
        regions = layout.sorted_ids, layout.expert_ids, layout.live_slots
        self.sorted_routes = Indexed(*(self.view(region, torch.int32) for region in regions))

    def view(self, region: Region, dtype: torch.dtype) -> Tensor:
        return self._bytes[region.start : region.start + region.size].view(dtype)


def as_words(ids: Tensor) -> Tensor:
    """Of a contiguous tensor. With one element, that may have any strides, which `view` would refuse."""
    return ids.as_strided([ids.numel()], [1]).view(torch.int32)


def top_k_arguments(ids: Tensor, expert_map: Tensor | None) -> dict[str, Argument]:
    return {
        "topk_ids": as_words(ids),
        "expert_map": expert_map,
        "ids_are_int64": int(ids.dtype == torch.int64),
        "map_length": 0 if expert_map is None else len(expert_map),
    }


def indexed_items(routing: Indexed, block_m: int) -> int:
    return min(routing.sorted_ids.numel(), routing.expert_ids.numel() * block_m)


class Sorter:
    def __init__(self, gpu: Gpu, form: str) -> None:
        self._count, self._place = (gpu.kernel(programs.sort(form, placing)) for placing in (False, True))

    def __call__(self, given: dict[str, Argument], totals: Tensor, out: Indexed, block_m: int, slots: int = 0) -> None:
        """`given` is the form's own arguments, with `items` and `routes`."""
        self._count(len(totals), **given, totals=totals)
        self._place(
            len(totals),
            **given,
            totals=totals,
            sorted_ids=out.sorted_ids,
            expert_ids=out.expert_ids,
            live_slots=out.num_tokens_padded,
            block_m=block_m,
            slots=slots,
        )


class ChunkSorter:
    """Sorts any routing into a call's chunks."""

    def __init__(
        self, gpu: Gpu, routing: TopK | Indexed | Contiguous | Masked, chunks: Chunks, block_m: int = 1
    ) -> None:
        form = "indexed" if isinstance(routing, Indexed) else "masked" if isinstance(routing, Masked) else "top_k"
        self._sort, self._chunks, self._block_m = Sorter(gpu, form), chunks, block_m

    def __call__(self, routing: TopK | Indexed | Contiguous | Masked, memory: Memory) -> None:
        routes = self._chunks.routes
        given: dict[str, Argument] = {"items": routes, "routes": routes}
        if isinstance(routing, TopK):
            given |= top_k_arguments(routing.ids, routing.expert_map)
        elif isinstance(routing, Contiguous):
            given |= top_k_arguments(routing.m_indices, None)
        elif isinstance(routing, Masked):
            given |= {"counts": routing.counts, "capacity": routes // len(routing.counts)}
        else:
            given |= {
                "items": indexed_items(routing, self._block_m),
                "given_sorted_ids": routing.sorted_ids,
                "given_expert_ids": routing.expert_ids,
                "given_live_slots": routing.num_tokens_padded,
                "given_block_m": self._block_m,
            }
        self._sort(given, memory.view(memory.layout.totals, torch.int32), memory.sorted_routes, self._chunks.width)


class Multiplier:
    """One GEMM. Route r reads row r // top_k; a top_k of 0 is the dense form. Strides count elements."""

    def __init__(
        self,
        gpu: Gpu,
        weights: Layout,
        kind: InputKind,
        dtype: torch.dtype,
        chunks: Chunks,
        *,
        top_k: int,
        x_stride: int,
        out_stride: int,
        activation: Activation | None = None,
    ) -> None:
        config, scheme = gpu.config, weights.scheme
        if kind.name in config.native_formats and not scheme.block_scaled:
            warnings.warn(
                "This GPU multiplies FP4 by FP4, but only from weights that are packed for it, so Tetrad decodes these "
                f"by hand, which is slower. Use tetrad.pack(w, input_format={kind.name!r}).",
                RuntimeWarning,
                stacklevel=1,
            )
        if activation is None:
            ending = "ragged" if weights.n % VECTOR else "plain"
        else:
            ending = "gated" if activation.gated else "ungated"
        kernels = {  # all of them, so that no later token count compiles
            width: gpu.kernel(programs.gemm(config, scheme, kind, dtype, ending, width))
            for width in config.widths(scheme, kind)
        }
        self._gemm = kernels[chunks.width]
        self._quantize = gpu.kernel(programs.quantize(scheme.format, dtype, weights.k)) if kind.quantizes else None
        self._weights, self._chunks, self._top_k, self._x_stride = weights, chunks, top_k, x_stride
        self._programs = round_up(chunks.most * weights.panels, config.dies)
        self._bias_start = weights.bias_start
        self._sizes: dict[str, Argument] = {
            "routes": chunks.routes,
            "top_k": top_k,
            "n": weights.n,
            "vectors": weights.k // VECTOR,
            "x_stride": _fp4_columns(weights.k) // 32 if kind.quantizes else x_stride // VECTOR,
            "out_stride": out_stride,
            "expert_vectors": weights.expert_bytes // 16,
            "bias_stride": weights.expert_bytes // 4 if weights.has_bias else -1,
            "activation": activations.NUMBERS[activation.name] if activation else 0,
            "limit": activation.limit if activation else 0.0,
            "alpha": activation.alpha if activation else 0.0,
            "beta": activation.beta if activation else 0.0,
        }

    def __call__(self, x: Tensor, data: Tensor, out: Tensor, memory: Memory, dense_bias: Tensor | None = None) -> None:
        sizes, bias = self._sizes, None
        if dense_bias is not None:
            sizes, bias = sizes | {"bias_stride": 0}, dense_bias.float()
        elif self._weights.has_bias:
            bias = _floats_from(data, self._bias_start)
        self._gemm(
            self._programs,
            **self._rows(x, data, memory),
            weights=data,
            bias=bias,
            out=out,
            sorted_ids=memory.sorted_routes.sorted_ids,
            expert_ids=memory.sorted_routes.expert_ids,
            live_slots=memory.sorted_routes.num_tokens_padded,
            **sizes,
        )

    def _rows(self, x: Tensor, data: Tensor, memory: Memory) -> dict[str, Argument]:
        """A token that has several routes is quantized once. A row that is one route's, only if that route is live."""
        if self._quantize is None:
            return {"x": x, "x_scales": None, "token_scales": None}
        layout, weights, chunks = memory.layout, self._weights, self._chunks
        scales, token_scales = memory.view(layout.scales, torch.uint8), memory.view(layout.token_scales, torch.float32)
        by_route = self._top_k == 1
        self._quantize(
            chunks.most * chunks.width if by_route else chunks.routes // max(self._top_k, 1),
            x=x,
            codes=memory.view(layout.codes, torch.int32),
            scales=scales,
            token_scales=token_scales,
            fixed_scale=_floats_from(data, weights.input_scale_start)
            if weights.scheme.format.has_global_scale
            else None,
            sorted_ids=memory.sorted_routes.sorted_ids,
            live_slots=memory.sorted_routes.num_tokens_padded,
            routes=chunks.routes if by_route else 0,
            vectors=weights.k // VECTOR,
            x_stride=self._x_stride // VECTOR,
        )
        return {"x": memory.view(layout.codes, torch.uint8), "x_scales": scales, "token_scales": token_scales}


def dense_chunks(rows: int, width: int) -> Chunks:
    return Chunks(rows, width, ceil_div(rows, width))


def _floats_from(data: Tensor, start: int) -> Tensor:
    """In the first expert."""
    return data[0, start:].view(torch.float32)


def _fp4_columns(k: int) -> int:
    return round_up(k, block_scaled.K_TILE_COLUMNS)
