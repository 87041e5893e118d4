"""What a quantization_config may ask for. Tensors of the usual names can hold rotated or rescaled weights."""

from typing import Any

from tetrad.checkpoints.readers.module import RUNS, Settings
from tetrad.checkpoints.storage.checkpoint import Checkpoint

# "fp8" is what DeepSeek-V4 says.
_METHODS = "compressed-tensors", "gptq", "awq", "auto-round", "auto_round", "modelopt", "mxfp4", "fp8", "quark"
_UNAPPLIED = "rotation", "rotation_config", "spinquant_config", "adapter"
_IN_THE_WEIGHTS = "weight_input", "weight_output"  # compressed-tensors' other locations are activations
_QUARK_AT_RUN_TIME = "online_r1_rotation", "r3", "r4"


def check(checkpoint: Checkpoint) -> None:
    settings, source = Settings.of(checkpoint.contents), checkpoint.source
    if (method := settings.get("quant_method")) and not any(known in str(method).lower() for known in _METHODS):
        raise ValueError(f"{source} has the unsupported quant_method {method!r}. {RUNS}")
    steps = [f"a {key}" for key in _UNAPPLIED if settings.get(key)]
    steps += _run_time_transforms(settings.get("transform_config")) + _quark_rotations(settings.get("algo_config"))
    if steps:
        raise ValueError(f"{source} has {steps[0]}, which Tetrad does not apply; use a copy without one")


def _run_time_transforms(config: Any) -> list[str]:
    if not config:
        return []
    try:
        places = [each["location"] for group in config["config_groups"].values() for each in group["apply"]]
    except (AttributeError, KeyError, TypeError):
        return ["a transform_config of an unknown form"]
    return [f"a transform_config with the location {place!r}" for place in places if place not in _IN_THE_WEIGHTS]


def _quark_rotations(config: Any) -> list[str]:
    """QuaRot has some at run time even where its config leaves them out."""
    found = []
    for algorithm in (each for each in (config if isinstance(config, list) else [config]) if isinstance(each, dict)):
        if algorithm.get("name") == "quarot":
            found.append("the rotation 'quarot' in its algo_config")
        found += [f"the rotation {key!r} in its algo_config" for key in _QUARK_AT_RUN_TIME if algorithm.get(key)]
    return found
