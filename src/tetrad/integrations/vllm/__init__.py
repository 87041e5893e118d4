"""The vLLM plugin.

`configs` reads what a layer holds, `takeover` decides who gets it, `method` loads and packs it, and `kernels` runs it.
`routing` has a shorter way for one token.
"""

import os

from tetrad.specs.version import VERSION

TESTED = "0.34", "0.35"
_SETTINGS = "TETRAD_VLLM", "TETRAD_INPUT_FORMAT", "TETRAD_QUANTIZE"


def install(switch: str) -> None:
    """`switch` is TETRAD_VLLM's value: "auto", "1" or "force"."""
    import vllm
    from vllm.logger import init_logger

    logger = init_logger("vllm.tetrad")
    if not vllm.__version__.startswith(tuple(f"{each}." for each in TESTED)):
        problem = f"Tetrad {VERSION} is tested with vLLM {' and '.join(TESTED)}, and this is {vllm.__version__}"
        if switch != "force":
            raise RuntimeError(
                f"{problem}. It uses vLLM's internal classes, which change between releases. Install one of those, "
                "unset TETRAD_VLLM, or set TETRAD_VLLM=force to try it anyway and check the outputs yourself."
            )
        logger.warning("%s. TETRAD_VLLM=force is set, so check the outputs.", problem)

    from vllm import envs
    from vllm.model_executor.layers.quantization import register_quantization_config

    from tetrad.integrations.vllm import routing, takeover
    from tetrad.integrations.vllm.configs import CONFIGS

    # vLLM's compiled graphs hold the kernel's padding, and their cache is keyed by these variables.
    envs.environment_variables["TETRAD_VLLM"] = lambda: " ".join(
        [VERSION, *(os.getenv(name, "") for name in _SETTINGS)]
    )
    takeover.Takeover.yields_to_native = switch == "auto"
    takeover.watch_other_configs()
    routing.take_single_tokens()
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    logger.warning_once(  # vLLM has not set up its logging yet, and would drop anything milder
        "Tetrad %s is on for the routed experts of compressed-tensors, MXFP4, ModelOpt NVFP4, GPTQ, AWQ, "
        "AutoRound, Quark and DeepSeek-V4 checkpoints. An expert layer that keeps its stock kernel gets a warning.",
        VERSION,
    )
