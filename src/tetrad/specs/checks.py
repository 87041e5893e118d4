"""Checks of public arguments. They read only metadata: they never wait for a GPU, and torch.compile traces them."""

from types import UnionType

import torch
from torch import Tensor

Shape = tuple[int | str, ...]  # a string names an axis of any size


def instance(name: str, value: object, kind: type | UnionType) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {getattr(kind, '__name__', kind)}, got {type(value).__name__}")


def integer(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")


def tensor(
    name: str,
    value: Tensor,
    dtypes: tuple[torch.dtype, ...],
    shape: Shape | None = None,
    device: torch.device | None = None,
) -> None:
    instance(name, value, Tensor)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but must be on {device} with the other arguments")
    if shape is not None and not _fits(value.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")


def _fits(actual: torch.Size, wanted: Shape) -> bool:
    if len(actual) != len(wanted):
        return False
    for size, want in zip(actual, wanted, strict=True):  # noqa: SIM110 (a generator costs a microsecond per call)
        if not isinstance(want, str) and size != want:
            return False
    return True
