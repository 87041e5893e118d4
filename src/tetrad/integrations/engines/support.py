"""What makes an engine's expert layer keep its stock kernel, as far as it is the same in every engine."""

from typing import Any

import torch

from tetrad.integrations.engines.sources import Source
from tetrad.runtime import choice, options
from tetrad.specs.chips import Target
from tetrad.specs.dtypes import SIXTEEN_BITS
from tetrad.specs.limits import MAX_EXPERTS, MAX_TOP_K

NOT_QUANTIZED = "the checkpoint does not quantize them"


class UnsupportedError(Exception):
    """Its text ends the sentence "Routed experts keep the stock kernel, because ..."."""


def refuse_if(*cases: tuple[Any, str]) -> None:
    """Each is a condition and its reason."""
    for fails, reason in cases:
        if fails:
            raise UnsupportedError(reason)


def backend_on(target: Target) -> str:
    """Describes the one that will run."""
    backend = choice.choose(target)
    if backend is options.PYTORCH and target.arch != "cpu":
        raise UnsupportedError(f"Tetrad has no kernel for {target.name} ({target.arch})")
    return f"{backend.name} backend ({backend.summary})"


def check_limits(dtype: torch.dtype, top_k: int, local_experts: int) -> None:
    refuse_if(
        (dtype not in SIXTEEN_BITS, f"the model's type is {dtype}"),
        (top_k > MAX_TOP_K, f"top-k is {top_k}, and the limit is {MAX_TOP_K}"),
        (local_experts > MAX_EXPERTS, f"a rank has more than {MAX_EXPERTS} of them"),
    )


def check_sizes(source: Source, hidden: int, intermediate: int) -> None:
    """Of the whole layer. A rank's share may have any width."""
    for own, columns in zip(source.gemms, (hidden, intermediate), strict=True):
        group = own.scheme.group
        refuse_if(
            (group % own.unit, f"their groups have {group} columns, which is no multiple of {own.unit}"),
            (columns % (group or own.unit), f"their {columns} columns are no multiple of {group or own.unit}"),
        )
    refuse_if((hidden % source.unit, f"their hidden size of {hidden} is no multiple of {source.unit}"))
