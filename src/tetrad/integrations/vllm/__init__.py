"""The vLLM plugin. `configs` decides which layers it takes, `method` loads and packs them, and `kernels` runs them."""

from tetrad.specs.version import VERSION

TESTED = "0.35"


def install(force: bool) -> None:
    import vllm
    from vllm.logger import init_logger

    logger = init_logger("vllm.tetrad")
    if not vllm.__version__.startswith(f"{TESTED}."):
        problem = f"Tetrad {VERSION} is tested with vLLM {TESTED}, and this is {vllm.__version__}"
        if not force:
            raise RuntimeError(
                f"{problem}. It uses vLLM's internal classes, which change between releases. Install vllm=={TESTED}.*, "
                "unset TETRAD_VLLM, or set TETRAD_VLLM=force to try it anyway and check the outputs yourself."
            )
        logger.warning("%s. TETRAD_VLLM=force is set, so check the outputs.", problem)

    from vllm import envs
    from vllm.model_executor.layers.quantization import register_quantization_config

    from tetrad.integrations.vllm.configs import CONFIGS

    # vLLM's compiled graphs hold the kernel's padding, and their cache is keyed by these variables.
    envs.environment_variables["TETRAD_VLLM"] = lambda: VERSION
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    logger.warning_once(  # vLLM has not set up its logging yet, and would drop anything milder
        "Tetrad %s is on for the routed experts of compressed-tensors, MXFP4, ModelOpt NVFP4, GPTQ and AWQ "
        "checkpoints. Unquantized models and other quantizations keep their stock kernels.",
        VERSION,
    )
