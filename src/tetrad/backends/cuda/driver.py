"""Loading and launching cubins through the CUDA driver, in PyTorch's context and on its current stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any, cast

import torch
from cuda.bindings import driver

from tetrad.backends import binaries
from tetrad.backends.cuda import compiler
from tetrad.backends.cuda.device import Launch, LaunchShape


def _checked(call: Any, *arguments: object) -> Any:
    status, *results = call(*arguments)
    if status:
        raise RuntimeError(f"{call.__name__} failed: {status.name}")
    return results[0] if results else None


@functools.cache
def _attributes(overlap: bool, cluster_blocks: int) -> list[Any]:
    attributes = []
    if overlap:
        attributes.append(early := driver.CUlaunchAttribute())
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster_blocks > 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = cluster_blocks, 1, 1
    return attributes


class _Launch:
    """All that cuLaunchKernelEx takes, made once: host time counts here."""

    def __init__(
        self, name: str, function: Any, shape: LaunchShape, overlap: bool, arguments: ctypes.Structure
    ) -> None:
        self.name, self.function, self.arguments = name, function, arguments
        self._pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        self.pointer_list = ctypes.addressof(self._pointer)  # one for each of the kernel's parameters
        attributes = _attributes(overlap, shape.cluster)
        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = shape.blocks, shape.threads, shape.shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        self.stream = 0  # the one that config has


class DriverDevice:
    """`arch` is NVRTC's name for it. With `overlap`, a kernel may start before its predecessor ends."""

    def __init__(self, index: int, arch: str, overlap: bool) -> None:
        self.index, self._arch, self._overlap = index, arch, overlap
        _checked(driver.cuInit, 0)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain, _checked(driver.cuDeviceGet, index))
        self._context_address = int(self._context)
        self._modules: dict[str, Any] = {}
        self._digests: dict[str, str] = {}
        self._functions: dict[tuple[str, str], Any] = {}
        self._shared_limits: dict[tuple[str, str], int] = {}
        self._loading = threading.Lock()

    @contextlib.contextmanager
    def _own_context(self) -> Iterator[None]:
        """The calling thread may be new, or have another device current."""
        _checked(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        """From PyTorch's allocator, without the microseconds that a tensor costs."""
        if torch._C._cuda_getDevice() != self.index:
            address: int = torch.cuda.caching_allocator_alloc(size, self.index)
            return address
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, torch._C._cuda_getCurrentRawStream(self.index))

    def free(self, address: int) -> None:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)

    def load(self, *programs: compiler.Program) -> None:
        with self._loading:
            missing = [program for program in programs if program.name not in self._modules]
            if missing:
                self._build_and_load(missing)
        for program in programs:
            binaries.note(self._digests[program.name])

    def _build_and_load(self, programs: list[compiler.Program]) -> None:
        with ThreadPoolExecutor() as pool, self._own_context():
            for program, binary in zip(programs, pool.map(compiler.build, programs, repeat(self._arch)), strict=True):
                self._digests[program.name] = binaries.digest(binary.cubin)
                self._modules[program.name] = _checked(driver.cuModuleLoadData, binary.cubin)

    def prepare(
        self, program: compiler.Program, kernel: str, shape: LaunchShape, arguments: ctypes.Structure
    ) -> Launch:
        key = program.name, kernel
        if key not in self._functions:
            self.load(program)
            with self._own_context():
                self._functions[key] = _checked(
                    driver.cuModuleGetFunction, self._modules[program.name], (compiler.KERNEL_PREFIX + kernel).encode()
                )
        if shape.shared_bytes > self._shared_limits.get(key, 0):
            self._allow_shared_memory(key, shape.shared_bytes)
        binaries.note(self._digests[program.name])
        return _Launch(kernel, self._functions[key], shape, self._overlap, arguments)

    def _allow_shared_memory(self, key: tuple[str, str], size: int) -> None:
        """Two kernels can share an SM only if both ask for the same split of L1 and shared memory."""
        attribute, function = driver.CUfunction_attribute, self._functions[key]
        with self._loading, self._own_context():
            self._shared_limits[key] = size = max(size, self._shared_limits.get(key, 0))
            _checked(
                driver.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size
            )
            _checked(
                driver.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
            )

    def launch(self, launches: Sequence[Launch]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context_address:
            with self._own_context():
                return self.launch(launches)
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        for each in cast("Sequence[_Launch]", launches):
            if each.stream != stream:
                each.config.hStream = each.stream = stream
            if status := driver.cuLaunchKernelEx(each.config, each.function, each.pointer_list, 0)[0]:
                raise RuntimeError(f"launching {each.name} failed: {status.name}")
