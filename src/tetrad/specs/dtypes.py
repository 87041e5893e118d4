"""The tensor types that arguments may have."""

import torch

SIXTEEN_BITS = torch.bfloat16, torch.float16  # of x and of results. The first is the default.
FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
INT32 = (torch.int32,)
INDICES = torch.int32, torch.int64


def check_dtype(dtype: torch.dtype | None) -> None:
    """For the `dtype` argument of a layer or a loader."""
    if dtype is not None and dtype not in SIXTEEN_BITS:
        raise ValueError(f"dtype {dtype} is not supported: activations are torch.bfloat16 or torch.float16")
