"""Where each tensor lies in one safetensors file.

The safetensors package tells that only while it keeps the file mapped, and parses the header each time it opens one.
A header as plain data serves every load, and holds on to no file.
"""

import json
from pathlib import Path
from typing import NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, UntypedStorage

from tetrad.checkpoints.storage.checkpoint import Outline

_LENGTH_BYTES = 8  # the file starts with its header's length
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}


class Entry(NamedTuple):
    type_name: str
    shape: tuple[int, ...]
    start: int  # in the file
    stop: int

    def tensor(self, name: str, file: UntypedStorage) -> Tensor:
        """A view of the file's bytes, where they are aligned for one."""
        data, (dtype, shape) = self.bytes_in(file), self.outline(name)
        return (data.clone() if self.start % dtype.itemsize else data).view(dtype).view(shape)

    def outline(self, name: str) -> Outline:
        dtype, shape = _DTYPES.get(self.type_name), list(self.shape)
        if dtype is None or (dtype == torch.float4_e2m1fn_x2 and shape[-1] % 2):
            raise ValueError(f"{name} is {self.type_name} of shape {shape}, for which PyTorch has no type")
        if dtype == torch.float4_e2m1fn_x2:  # the header counts values, and PyTorch pairs
            shape[-1] //= 2
        return Outline(dtype, tuple(shape))

    def bytes_in(self, file: UntypedStorage) -> Tensor:
        """With a storage of their own, so that saving or copying the tensor does not take the whole file along."""
        return torch.asarray(file[self.start : self.stop], dtype=torch.uint8, device="cpu")


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, framework="numpy"):  # which checks the header against the file
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt; fetch it again ({error})") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Entry(each["dtype"], tuple(each["shape"]), *(data_start + offset for offset in each["data_offsets"]))
        for name, each in header.items()
    }


def map_file(path: Path) -> UntypedStorage:
    """Its bytes. Pages are read on first use, and writes to them stay in this process."""
    return cast("UntypedStorage", UntypedStorage.from_file(str(path), False, path.stat().st_size))
