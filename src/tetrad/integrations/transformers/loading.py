"""Choosing the model's class, and having transformers build it around the packed layers."""

import contextlib
import copy
import functools
import os
from typing import Any

import torch
import transformers
from packaging.version import Version

from tetrad.checkpoints import names
from tetrad.checkpoints.storage import Checkpoint, Safetensors, open_checkpoint
from tetrad.checkpoints.storage.folders import Folder, UnansweredError
from tetrad.formats import catalog, inputs
from tetrad.formats.rounding import Rounding
from tetrad.integrations.transformers import llama4, quantizer, routing, saving
from tetrad.integrations.transformers.load_plan import LoadPlan
from tetrad.specs.chips import default_device
from tetrad.specs.dtypes import check_dtype

_HUB_OPTIONS = "revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download"
_SAME_ARCHITECTURES = {"kimi_k2": "deepseek_v3"}  # of models that transformers knows under another name
_REFUSED = {
    **dict.fromkeys(["quantization_config", "experts_implementation"], "Tetrad runs the experts"),
    **dict.fromkeys(["tp_plan", "tp_size", "distributed_config"], "use device_map, or vLLM, for several GPUs"),
    **dict.fromkeys(["state_dict", "variant"], "the weights come from the source's safetensors or GGUF files"),
}


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: Any,
    rounding: Rounding | None,
    modes: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    if Version(transformers.__version__).release < (5, 17):
        raise ImportError(f"tetrad.from_pretrained needs transformers 5.17 or later, not {transformers.__version__}")
    for name in _REFUSED.keys() & options:
        raise ValueError(f"{name} is not supported: {_REFUSED[name]}")
    mapped = options.get("device_map") is not None
    if mapped and device is not None:
        raise ValueError("pass device or device_map, not both")
    input_kind = inputs.kind_named(modes["input_format"])
    if rounding is not None:
        catalog.check_meets(input_kind, catalog.rounded_format_named(rounding.format), "quantize")
    dtype = options.pop("torch_dtype", None) or dtype
    dtype = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_dtype(dtype)
    device = None if mapped else default_device() if device is None else torch.device(device)

    hub = {name: value for name in _HUB_OPTIONS if (value := options.pop(name, None)) is not None}
    if (gguf_file := options.pop("gguf_file", None)) is not None:
        source = f"{os.fspath(source)}/{gguf_file}"
    checkpoint, folder = _open(source, hub)
    names.check_claims(checkpoint)
    hub |= {"revision": folder.commit} if folder and folder.commit else {}
    source, wants_report = os.path.expanduser(source), options.pop("output_loading_info", False)
    config, options = _config(source, checkpoint, hub, options)
    dtype = dtype or (torch.float16 if config.dtype in (torch.float16, "float16") else torch.bfloat16)
    model_class = _model_class(config)
    with torch.device("meta"):
        skeleton = model_class._from_config(copy.deepcopy(config), dtype=dtype)
    plan = LoadPlan(checkpoint, skeleton, options.get("key_mapping"), dtype, rounding)

    job = quantizer.Job(plan, device, dtype, modes)
    options["generation_config"] = options.get("generation_config") or (folder and _generation_config(folder))
    options |= {"quantization_config": quantizer.TetradConfig(*rounding or ()), "output_loading_info": True}
    token = quantizer.current.set(job)
    try:
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=plan.tensors, dtype=dtype, **options
        )
    except RuntimeError:
        if job.error is None:
            raise
        raise job.error from None
    finally:
        quantizer.current.reset(token)
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ValueError(
            f"{source} lacks {len(missing)} of the tensors of {model_class.__name__}, such as {missing[0]}"
        )
    if folder is None and (unplaced := sorted(report["unexpected_keys"])):  # llama.cpp would use them
        raise ValueError(f"{source} has what would be {unplaced[0]}, for which {model_class.__name__} has no place")
    job.install(model if device is None else model.to(device))
    model.name_or_path = model.config.name_or_path = source
    model.requires_grad_(False).eval()
    routing.install(model, [*plan.experts, *plan.to_quantize], dtype)
    llama4.route_sparsely(model, [*plan.experts, *plan.to_quantize])
    _prepare_peft()
    model.save_pretrained = functools.partial(saving.save_pretrained, model, plan.origins())
    model.num_parameters = functools.partial(saving.num_parameters, model)
    return (model, report) if wants_report else model


@functools.cache
def _prepare_peft() -> None:
    """Now, because PEFT has no way to ask a model about its layers. One that cannot be imported cannot be used."""
    with contextlib.suppress(ImportError):
        from tetrad.integrations.transformers import peft_injection

        peft_injection.install()


def _open(source: str | os.PathLike[str], hub: dict[str, Any]) -> tuple[Checkpoint, Folder | None]:
    """With the folder of its other files, which a GGUF file does without."""
    checkpoint = open_checkpoint(source, **hub)
    if not isinstance(checkpoint, Safetensors):
        from tetrad.integrations.transformers.gguf_view import GgufView

        return GgufView(checkpoint), None
    if os.path.isfile(source):
        raise ValueError(f"source must be a folder, a hub id or a GGUF file, got {checkpoint.source}")
    return checkpoint, checkpoint.folder


def _config(source: str, checkpoint: Checkpoint, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """Without its quantization, which is Tetrad's to read. Also returns the options that are not the config's."""
    model_type = str(checkpoint.contents.config.get("model_type"))
    if (config := options.pop("config", None)) is not None:
        config = copy.deepcopy(config)
    elif model_type in _SAME_ARCHITECTURES or not isinstance(checkpoint, Safetensors):
        stated = copy.deepcopy(checkpoint.contents.config)
        settings = {key: value for key, value in stated.items() if key not in ("model_type", "auto_map")}
        config_class = transformers.CONFIG_MAPPING[_SAME_ARCHITECTURES.get(model_type, model_type)]
        config, options = config_class.from_dict(settings, return_unused_kwargs=True, **options)
    else:
        options = {"trust_remote_code": False} | options
        config, options = transformers.AutoConfig.from_pretrained(source, return_unused_kwargs=True, **hub, **options)
    for level in config, *(getattr(config, name, None) for name in config.sub_configs):
        getattr(level, "__dict__", {}).pop("quantization_config", None)
    return config, {name: value for name, value in options.items() if name not in ("name_or_path", *_HUB_OPTIONS)}


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    for mapping in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers {transformers.__version__} has no class for the model_type {config.model_type!r}")


def _generation_config(folder: Folder) -> Any:
    """Without one, transformers makes it from the model's config."""
    try:
        path = folder.find("generation_config.json")
    except UnansweredError as error:
        if not error.offline:
            raise
        return None
    return path and transformers.GenerationConfig.from_pretrained(path.parent)
