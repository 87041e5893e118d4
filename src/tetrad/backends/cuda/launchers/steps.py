"""The launches that several operations use. Each function sizes one, and leaves its addresses for a call to bind."""

import ctypes
import enum
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.config import Config
from tetrad.backends.cuda.device import Gpu, Launch, LaunchShape
from tetrad.backends.operations import Layer
from tetrad.formats.inputs import InputKind
from tetrad.packing.layout import Layout
from tetrad.specs.activations import Activation
from tetrad.specs.routing import TopK
from tetrad.specs.sizes import ceil_div, round_up

ELEMENT_BYTES = 2  # of x and out, unless x comes in FP8
_GEMM_THREADS = 384
_QUANTIZE_THREADS = 256
_QUANTIZE_BLOCKS_PER_SM = 16
_MAX_THREADS = 1024
_MAX_REMEMBERED_SIZES = 1024
# A block of the sort places 32 routes at a time, so more are faster, until their counting of all routes fills L2.
_SORT_BLOCK_ROUTES, _MAX_SORT_BLOCKS = 256, 64


class Follows(enum.IntEnum):
    """As in kernels/quantize.cuh."""

    ANY_KERNEL = 0
    PLAN = 1
    GATE_UP = 2


class LayerPrograms(NamedTuple):
    main: Program
    routing: Program
    few_tokens: Program


@functools.cache
def layer_programs(config: Config, layer: Layer, dtype: torch.dtype) -> LayerPrograms:
    operands = programs.Operands(layer.schemes, layer.input_kind, dtype)
    kind = config, operands, layer.activation.name, layer.activation.gated
    return LayerPrograms(
        main=programs.layer(*kind),
        routing=programs.routing(config.for_routed(operands.input_kind, *operands.schemes)),
        few_tokens=programs.few_token_layer(*kind),
    )


def load_layer(gpu: Gpu, layer: Layer, dtype: torch.dtype) -> LayerPrograms:
    """All its programs side by side, so that no later token count compiles anything."""
    wanted = layer_programs(gpu.config, layer, dtype)
    gpu.device.load(*wanted)
    return wanted


def load_dense(gpu: Gpu, operands: programs.Operands) -> None:
    few_tokens = [] if operands.input_kind.quantizes else [programs.few_token_dense(gpu.config, operands)]
    gpu.device.load(programs.dense(gpu.config, operands), *few_tokens)


def top_k_ids(experts: int, routing: TopK) -> ctypes.Structure:
    return arguments.TopKIds(
        ids_are_int64=routing.ids.dtype == torch.int64,
        global_experts=experts if routing.expert_map is None else len(routing.expert_map),
        experts=experts,
        top_k=routing.ids.shape[1],
    )


def activation_constants(activation: Activation) -> ctypes.Structure:
    return arguments.ActivationConstants(limit=activation.limit, alpha=activation.alpha, beta=activation.beta)


def plan_bytes(config: Config, runs: int, slots: int) -> int:
    """For that many runs of one expert. Each has at most one chunk that is not full."""
    chunks = runs + slots // config.max_width
    return ctypes.sizeof(arguments.Plan) + chunks * ctypes.sizeof(arguments.Chunk)


def quantized_bytes(kind: InputKind, rows: int, columns: int) -> int:
    return rows * kind.row_bytes(columns) if kind.quantizes else 0


def routing_threads(items: int) -> int:
    """One thread per item, in whole warps. Warps that have nothing to do would still slow the others down."""
    return min(round_up(max(items, 1), 32), _MAX_THREADS)


def sort_shape(routes: int, experts: int) -> LaunchShape:
    blocks = min(max(ceil_div(routes, _SORT_BLOCK_ROUTES), 1), _MAX_SORT_BLOCKS)
    return LaunchShape(blocks, routing_threads(max(experts, min(routes, _SORT_BLOCK_ROUTES), routes // 8)))


def plan_masked(gpu: Gpu, routing: Program, experts: int, rows: int) -> Launch:
    args = arguments.PlanMaskedArgs(experts=experts, capacity=rows // experts)
    return gpu.device.prepare(routing, "plan_masked", LaunchShape(1, routing_threads(experts)), args)


def quantize(
    gpu: Gpu,
    kind: InputKind,
    weights: Layout,
    x: Tensor,
    x_scale: Tensor | None,
    dtype: torch.dtype,
    *,
    runs: int,
    follows: Follows,
) -> Launch:
    """x's rows are `runs` equal runs, of which the masked form's counts say how much is live."""
    rows, k = x.shape
    args = arguments.QuantizeArgs(
        x_stride=x.stride(0) * x.element_size(),
        out_stride=kind.row_bytes(k),
        k=k,
        runs=runs,
        capacity=rows // runs,
        follows=follows,
    )
    if x_scale is not None:
        args.x_scale_strides[:] = x_scale.stride() if x_scale.ndim == 3 else (0, *x_scale.stride())
    blocks = runs * min(rows // runs, ceil_div(_QUANTIZE_BLOCKS_PER_SM * gpu.sms, runs))
    program = programs.quantize(gpu.config, weights.scheme.order)
    kernel = f"quantize_{programs.ELEMENTS[dtype]}"
    return gpu.device.prepare(program, kernel, LaunchShape(blocks, _QUANTIZE_THREADS), args)


def bind_input(quantizer: Launch | None, x: Tensor, x_scale: Tensor | None, counts: int, quantized_x: int) -> int:
    """Returns where the GEMM finds its rows."""
    if quantizer is None:
        return x.data_ptr()
    args = quantizer.arguments
    args.x, args.out, args.counts = x.data_ptr(), quantized_x, counts
    args.x_scales = 0 if x_scale is None else x_scale.data_ptr()
    return quantized_x


@functools.lru_cache(_MAX_REMEMBERED_SIZES)
def gemm_sizes(weights: Layout, kind: InputKind, *, x_stride: int, out_stride: int, top_k: int) -> ctypes.Structure:
    """To be copied into a kernel's arguments. Strides count elements. Quantized rows have one of their own."""
    return arguments.Gemm(
        expert_bytes=weights.expert_bytes,
        x_stride=kind.row_bytes(weights.k) if kind.quantizes else x_stride * ELEMENT_BYTES,
        out_stride=out_stride * ELEMENT_BYTES,
        n=weights.n,
        k=weights.k,
        top_k=top_k,
        bias_offset=weights.bias_start - weights.section_bytes.body if weights.has_bias else 0,
    )


def gemm_kernel(gpu: Gpu, program: Program, args: ctypes.Structure, blocks: int, cluster: int = 1) -> Launch:
    shape = LaunchShape(blocks, _GEMM_THREADS, gpu.config.shared_kib * 1024, cluster)
    return gpu.device.prepare(program, program.name, shape, args)
