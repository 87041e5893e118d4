"""Whether a GPTQ-style file stores each zero point as it is (version 2) or one less (version 1).

The labels are those that AutoGPTQ, GPTQModel and AutoRound write and read.
"""

import re
import warnings
from typing import Any, NamedTuple

from torch import Tensor

from tetrad.checkpoints.readers import matrices
from tetrad.checkpoints.readers.module import Module
from tetrad.checkpoints.storage.checkpoint import setting
from tetrad.formats.integer import Integer

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_FORMAT_VERSIONS = {"gptq": 1, "gptq_v2": 2, "gptq_p": 2}
_AUTOROUND_VERSIONS = {
    1: r"auto|(auto_round:)?((auto_|ipex_)?gptq(:\w+)?|\w+_zp)",
    2: r"auto_round(:(exllamav2|triton|tritonv2|torch|qbits|hpu))?|(auto_round:)?gptqmodel",
}
_TO_STATE = "state checkpoint_format in every config: 'gptq' if they are stored one less, or 'gptq_v2' if as they are"


class _Label(NamedTuple):
    text: str  # for messages
    version: int | None  # None if the label is unknown


def read(module: Module, format: Integer, words: Tensor, n: int) -> Tensor:
    """qzeros, int32 [groups, words of N] -> [N, groups]."""

    def split(words: Tensor) -> Tensor:
        return format.split_codes(matrices.word_bytes(words))[:, :n]

    stored, middle, labels = split(words), format.middle_code, _labels(module)
    symmetries = module.settings.anywhere("sym") or [True]  # a module may have its own
    uniform = bool((stored == stored[0, 0]).all())
    if True in symmetries and uniform and int(stored[0, 0]) in (middle - 1, middle):
        for label in labels:
            if label.version is None:
                _warn(f"Tetrad does not know {label.text}, and reads {module.checkpoint.source} as symmetric GPTQ.")
        return stored.new_full(stored.T.shape, middle)  # whatever the label says
    if module.settings.anywhere("sym") == [True]:
        if uniform:
            problem = f"holds {int(stored[0, 0])} as every zero point, but sym=true makes them {middle}"
            module.refuse("qzeros", f"{problem}; quantize the model again, or correct sym in its config")
        _warn(f"{module.checkpoint.source} says sym=true, but its qzeros differ. Tetrad uses those zero points.")
    # Version 1 subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
    return split(words + _ONE_IN_EACH_CODE[format.code_bits]).T if _version(module, labels) == 1 else stored.T


def _version(module: Module, labels: list[_Label]) -> int | None:
    for label in labels:
        if label.version is None:
            module.refuse("qzeros", f"holds zero points under the unknown {label.text}; remove it, and {_TO_STATE}")
        if label.version != labels[0].version:
            module.refuse("qzeros", f"holds zero points on which {labels[0].text} and {label.text} differ; {_TO_STATE}")
    if labels:
        return labels[0].version
    for error in module.checkpoint.unanswered:
        if not getattr(error, "offline", False):
            raise error
        _warn(f"Tetrad assumes zero points of GPTQ version 1, though a side config could say otherwise: {error}.")
    return 1


def _labels(module: Module) -> list[_Label]:
    contents, labels = module.checkpoint.contents, []
    for file, settings in {
        "config.json": setting(contents.config, "quantization_config"),
        **contents.side_configs,
    }.items():
        if not isinstance(settings, dict):
            continue
        for key in "checkpoint_format", "format":
            if value := settings.get(key):
                labels.append(_Label(f"{key} {value!r} in {file}", _FORMAT_VERSIONS.get(str(value).lower())))
        if "round" in str(module.settings.get("quant_method")) and (own := _autoround_key(settings)):
            labels.append(_Label(f"{own} {settings[own]!r} in {file}", _autoround_version(module, str(settings[own]))))
    return labels


def _autoround_key(settings: dict[str, Any]) -> str | None:
    """Before 0.5, `backend` named the packing. Since then it names a kernel, such as "auto" or "marlin"."""
    if settings.get("packing_format"):
        return "packing_format"
    return "backend" if str(settings.get("backend")).startswith("auto_round") else None


def _autoround_version(module: Module, label: str) -> int | None:
    if module.has("act_scales"):  # its packer for quantized activations
        return 1
    if label == "auto_round:gptqmodel" and str(module.settings.get("autoround_version")).startswith("0.5."):
        return 1  # that release sends every label with "gptq" in it to one packer
    return next((version for version, known in _AUTOROUND_VERSIONS.items() if re.fullmatch(known, label)), None)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
