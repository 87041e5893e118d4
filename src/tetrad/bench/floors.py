"""What the hardware allows, measured in the same run: a plain read of the weights, and dense matrix multiplication."""

import functools
from collections.abc import Callable
from ctypes import c_int32, c_uint64, c_void_p
from importlib import resources

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.compiler import Program
from tetrad.backends.cuda.config import WGMMA_CONFIG
from tetrad.backends.cuda.device import LaunchShape
from tetrad.bench import timing
from tetrad.specs.chips import Target

_ReadArgs = arguments.struct("ReadArgs", data=c_void_p, bytes=c_uint64)
_READ_SHARED_BYTES = 129 * 1024  # its copies, and their barriers
_MultiplyArgs = arguments.struct("MultiplyArgs", operands=c_void_p, sums=c_void_p, rounds=c_int32)
_MULTIPLY_THREADS, _MULTIPLY_VALUES, _MULTIPLY_ROUNDS = 256, 48, 8192  # the values are those of one thread
_WARP_FLOPS_PER_ROUND = 2 * 32 * 64 * 16


def _program(name: str, struct: arguments.Struct) -> Program:
    source = resources.files(__package__).joinpath(f"{name}.cuh").read_text("utf-8")
    return programs.with_headers(name, WGMMA_CONFIG.prelude + source + arguments.assertions(struct))


def read_program() -> Program:
    return _program("read", _ReadArgs)


def multiply_program() -> Program:
    return _program("multiply", _MultiplyArgs)


def mma_sync_tflops(device: torch.device, method: timing.Method) -> float:
    """The rate of a bare loop of that instruction, on any NVIDIA GPU from Ampere on."""
    from tetrad.backends.cuda.driver import DriverDevice

    target = Target.of(device)
    shape = LaunchShape(2 * target.sms, _MULTIPLY_THREADS)
    operands = torch.randn(shape.blocks * shape.threads, _MULTIPLY_VALUES, dtype=torch.bfloat16, device=device)
    sums = operands.new_empty(len(operands), dtype=torch.float32)
    args = _MultiplyArgs(operands=operands.data_ptr(), sums=sums.data_ptr(), rounds=_MULTIPLY_ROUNDS)
    gpu = DriverDevice(device.index, target.arch, overlap=False)
    launch = gpu.prepare(multiply_program(), "multiply_only", shape, args)
    flops = len(operands) // 32 * _MULTIPLY_ROUNDS * _WARP_FLOPS_PER_ROUND
    return flops / timing.microseconds(lambda: gpu.launch([launch]), device, method) / 1e6


def _reader(device: torch.device) -> Callable[[Tensor], object]:
    target = Target.of(device)
    if target.arch != "sm_90":
        return lambda data: data.sum()
    from tetrad.backends.cuda.driver import DriverDevice

    gpu, args = DriverDevice(device.index, WGMMA_CONFIG.compiler_arch(target.arch), overlap=True), _ReadArgs()
    launch = gpu.prepare(read_program(), "read_bytes", LaunchShape(target.sms, 1, _READ_SHARED_BYTES), args)

    def read(data: Tensor) -> None:
        args.data, args.bytes = data.data_ptr(), data.nbytes
        gpu.launch([launch])

    return read


class Floors:
    def __init__(self, device: torch.device, method: timing.Method) -> None:
        self._device, self._read = device, _reader(device)
        # A read draws too little power to be slowed by a longer run. The median keeps a host stall out of the floor.
        self._read_method = timing.Method("read", min(method.warmup_ms, 25), min(method.measure_ms, 100), "median")
        self.read_us = functools.cache(self._time_read)
        # CPUs without BF16 instructions emulate them, so the PyTorch backend's FP32 is their yardstick.
        size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (768, torch.float32)
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        self.dense_tflops = 2e-6 * size**3 / timing.microseconds(lambda: a @ b.T, device, method)
        self.fp8_tflops = self.dense_tflops
        if Target.of(device).arch == "sm_90":
            a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)
            multiply = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=dtype, use_fast_accum=True)
            self.fp8_tflops = 2e-6 * size**3 / timing.microseconds(multiply, device, method)

    def _time_read(self, size: int) -> float:
        data = torch.empty(size // 8, dtype=torch.int64, device=self._device).random_()
        return timing.microseconds(lambda: self._read(data), self._device, self._read_method)
