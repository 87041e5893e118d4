"""Whole transformers models. `load_plan` reads the checkpoint, `quantizer` joins their loader, and `modules` run."""

import importlib.util
import os
from typing import Any

import torch

from tetrad.formats.rounding import Rounding


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    search: bool = False,
    input_format: str | None = None,
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """A transformers model whose experts, and any quantized linear layers, stay packed. PEFT can add LoRA adapters.

    Args:
        source: a folder or a Hugging Face Hub id with safetensors files, or a GGUF file as `load_experts` takes it.
        device: by default the current GPU, or else the CPU. For several GPUs, pass `device_map` instead.
        dtype: torch.bfloat16 or torch.float16. By default the checkpoint's, or torch.bfloat16 if it has neither.
        quantize, group_size, search: for experts that are not quantized, the arguments of `tetrad.quantize`.
        input_format, batch_invariant: as for `Experts` and `linear`. The rest of the model is not affected.
        options: passed to transformers, such as `attn_implementation`, `device_map`, `revision` or a config's field.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("tetrad.from_pretrained needs transformers: pip install 'transformers>=5.17'")
    from tetrad.integrations.transformers import loading

    modes = {"input_format": input_format, "batch_invariant": batch_invariant}
    return loading.load(source, device, dtype, Rounding.asked_for(quantize, group_size, search), modes, options)
