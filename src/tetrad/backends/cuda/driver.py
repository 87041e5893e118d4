"""Loading and launching cubins through the CUDA driver, in PyTorch's context and on its current stream."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import torch
from cuda.bindings import driver

from tetrad.backends.cuda import compiler

# (blocks, threads per block, the kernel's one argument)
Launch = Callable[[int, int, bytes], None]


def _checked(call: Any, *arguments: Any) -> Any:
    status, *results = call(*arguments)
    if status:
        raise RuntimeError(f"{call.__name__} failed: {status.name}")
    return results[0] if results else None


class Device:
    """`arch` is NVRTC's name for it. With `overlap`, a kernel may start before its predecessor ends."""

    def __init__(self, index: int, arch: str, overlap: bool) -> None:
        self.index, self._arch, self._overlap = index, arch, overlap
        _checked(driver.cuInit, 0)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain, _checked(driver.cuDeviceGet, index))
        self._modules: dict[str, Any] = {}
        self._lock = threading.Lock()

    def _in_context(self, call: Any, *arguments: Any) -> Any:
        """The calling thread may be new, or have another device current."""
        _checked(driver.cuCtxPushCurrent, self._context)
        try:
            return _checked(call, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        """Scratch for the current stream from PyTorch's allocator, without the microseconds that a tensor costs."""
        if torch._C._cuda_getDevice() != self.index:
            address: int = torch.cuda.caching_allocator_alloc(size, self.index)
            return address
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, torch._C._cuda_getCurrentRawStream(self.index))

    def free(self, address: int) -> None:
        """Work that is already on the stream may still use it."""
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)

    def prepare(self, *programs: compiler.Program) -> None:
        """Compile side by side, and load, those that are not loaded yet."""
        with self._lock, ThreadPoolExecutor() as pool:
            missing = [program for program in programs if program.name not in self._modules]
            for program, binary in zip(missing, pool.map(compiler.build, missing, repeat(self._arch)), strict=True):
                self._modules[program.name] = self._in_context(driver.cuModuleLoadData, binary.cubin)

    def load(self, program: compiler.Program, name: str, shared_bytes: int = 0, cluster: int = 1) -> Launch:
        """The kernel must call wait_for_previous_kernel itself."""
        self.prepare(program)
        function = self._in_context(driver.cuModuleGetFunction, self._modules[program.name], name.encode())
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._in_context(driver.cuFuncSetAttribute, function, limit, shared_bytes)

        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        together = driver.CUlaunchAttribute()
        together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        together.value.clusterDim.x, together.value.clusterDim.y, together.value.clusterDim.z = cluster, 1, 1
        config.sharedMemBytes, config.attrs = shared_bytes, [overlap, together]
        config.numAttrs = self._overlap + (cluster > 1)
        # Host time counts here: the config is built once, and changed only when it has to be.
        lock, configured = threading.Lock(), (0, 0, 0)
        index, context, current_stream = self.index, int(self._context), torch._C._cuda_getCurrentRawStream

        def launch(blocks: int, threads: int, argument: bytes) -> None:
            nonlocal configured
            pointers, wanted = ctypes.c_char_p(argument), (blocks, threads, current_stream(index))
            with lock:
                if wanted != configured:
                    config.gridDimX, config.blockDimX, config.hStream = configured = wanted
                if int(driver.cuCtxGetCurrent()[1]) != context:
                    self._in_context(driver.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)
                elif status := driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0)[0]:
                    raise RuntimeError(f"launching {name} failed: {status.name}")

        return launch
