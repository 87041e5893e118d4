"""A dense GEMM: quantize if the input is, then the dense kernel, then for some tilings sum_partials."""

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs, tiling
from tetrad.backends.cuda.device import Gpu, LaunchShape
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import Launcher, address
from tetrad.backends.operations import Gemm, GemmTensors
from tetrad.backends.scratch import ScratchLayout
from tetrad.specs.routing import GemmRouting
from tetrad.specs.sizes import ceil_div

_SUM_THREADS = 256
_SUM_THREAD_BYTES = 32  # two float4


class DenseScratch(ScratchLayout):
    def __init__(self, gemm: Gemm, rows: int, cut: tiling.Tiling) -> None:
        self.partials = self._add(cut.scratch_bytes)
        self.quantized_x = self._add(steps.quantized_bytes(gemm.input_kind, rows, gemm.weights.k))


class DenseLauncher(Launcher[GemmTensors, GemmRouting, Tensor]):
    def __init__(self, gpu: Gpu, gemm: Gemm, tensors: GemmTensors, out: Tensor) -> None:
        x, kind = tensors.x, gemm.input_kind
        operands = programs.Operands((gemm.weights.scheme,), kind, out.dtype)
        steps.load_dense(gpu, operands)
        program = programs.dense(gpu.config, operands)
        cut = tiling.choose(gpu.config, gemm.weights, len(x), gpu.sms, gemm.batch_invariant)

        self._quantizer = None
        if kind.quantizes:
            self._quantizer = steps.quantize(
                gpu, kind, gemm.weights, x, None, out.dtype, runs=1, follows=steps.Follows.ANY_KERNEL
            )

        self._args = arguments.DenseArgs(
            common=arguments.GemmArgs(routes=len(x)),
            bias_is_fp32=tensors.bias is not None and tensors.bias.dtype == torch.float32,
            width=cut.width,
            split_k=cut.split_k,
            tile_stages=cut.tile_stages,
            chunk_tiles=cut.chunk_tiles,
            tiles=cut.tiles,
            share=cut.share,
            period=cut.period,
            cluster=cut.cluster,
        )
        gemms = self._args.common.gemms
        gemms[0] = steps.gemm_sizes(gemm.weights, kind, x_stride=x.stride(0), out_stride=out.stride(0), top_k=1)
        self._gemm = gemms[0]
        kernel = steps.gemm_kernel(gpu, program, self._args, cut.blocks, cut.cluster)

        adder = None
        if cut.scratch_bytes:
            blocks = cut.tiles * ceil_div(cut.partial_bytes, _SUM_THREADS * _SUM_THREAD_BYTES)
            adder = gpu.device.prepare(program, "sum_partials", LaunchShape(blocks, _SUM_THREADS), self._args)
        self._scratch = DenseScratch(gemm, len(x), cut)
        super().__init__(gpu, self._scratch.total, self._quantizer, kernel, adder)

    def _bind(self, tensors: GemmTensors, routing: GemmRouting, out: Tensor, scratch: int) -> None:
        quantized_x = scratch + self._scratch.quantized_x.start
        self._gemm.x = steps.bind_input(self._quantizer, tensors.x, None, 0, quantized_x)
        self._gemm.weights = tensors.weights.data_ptr()
        self._gemm.out = out.data_ptr()
        self._args.bias = address(tensors.bias)
        self._args.partials = scratch + self._scratch.partials.start
