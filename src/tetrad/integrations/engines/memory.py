"""One allocation for each GEMM, which first holds the checkpoint's tensors and then the packed matrix. So:

- a layer ends with two parameters, [experts, bytes] each, and load balancing moves an expert by copying two rows;
- a reload can view the same memory as the checkpoint again, and leaves the addresses that CUDA graphs captured;
- nothing is kept twice.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tetrad.integrations.engines.sources import ParameterSpec
from tetrad.specs.sizes import round_up

_ALIGNMENT = 256


def allocate_views(specs: dict[str, ParameterSpec], experts: int, packed_bytes: int) -> dict[str, Tensor]:
    """Zeros by role, on the default device. The first, which are the codes, start the allocation."""
    ranges, end = {}, 0
    for role, spec in specs.items():
        size = experts * math.prod(spec.shape) * spec.dtype.itemsize
        ranges[role] = slice(end, end + size)
        end += round_up(size, _ALIGNMENT)
    memory = torch.zeros(round_up(max(end, packed_bytes), _ALIGNMENT), dtype=torch.uint8)
    return {role: memory[ranges[role]].view(spec.dtype).view(experts, *spec.shape) for role, spec in specs.items()}


def take_over(loaded: Mapping[str, Tensor], packed: Tensor) -> None:
    """The codes become the packed matrix. The others become empty, but stay where a direct reload will look."""
    codes = loaded["codes"]
    memory = codes.untyped_storage()
    # Offloading and a layerwise reload give each parameter memory of its own, which is too small.
    if memory.nbytes() >= packed.nbytes and not codes.storage_offset():
        packed = packed.new_empty(0).set_(memory, 0, packed.shape, packed.stride()).copy_(packed)
    for parameter in loaded.values():
        if parameter is codes:
            parameter.data = packed
        elif parameter.untyped_storage().data_ptr() == memory.data_ptr():
            parameter.data = parameter.data[:0]
        else:
            parameter.data = parameter.data[:0].clone()
