"""The SGLang plugin.

`configs` reads what a layer holds, `support` and `takeover` decide who gets it, `method` loads and runs it, and
`updates` guards new weights.
"""

import functools
import logging
import os
from typing import Any

from tetrad.specs.version import VERSION

TESTED = "1.0"
logger = logging.getLogger("sglang.tetrad")


def install(switch: str) -> None:
    """`switch` is TETRAD_SGLANG's value: "auto", "1" or "force"."""
    import sglang

    if os.environ.get("TETRAD_QUANTIZE"):
        raise ValueError("TETRAD_QUANTIZE is for vLLM; for SGLang, save a copy with `tetrad quantize`")
    if not sglang.__version__.startswith(f"{TESTED}."):
        problem = f"Tetrad {VERSION} is tested with SGLang {TESTED}, and this is {sglang.__version__}"
        if switch != "force":
            raise RuntimeError(
                f"{problem}. It uses SGLang's internal classes, which change between releases. Install that one, "
                "unset TETRAD_SGLANG, or set TETRAD_SGLANG=force to try it anyway and check the outputs yourself."
            )
        logger.warning("%s. TETRAD_SGLANG=force is set, so check the outputs.", problem)

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from tetrad.integrations.sglang import takeover

    hook: Any = functools.partial(takeover.build_layer, yields_to_native=switch == "auto")
    HookRegistry.register(takeover.CONSTRUCTOR, hook, HookType.AROUND)
    logger.warning(  # SGLang has not set up its logging yet, and would drop anything milder
        "Tetrad %s is on for the routed experts of compressed-tensors, MXFP4, ModelOpt NVFP4, GPTQ, AWQ, "
        "AutoRound and DeepSeek-V4 checkpoints. An expert layer that keeps its stock kernel gets a warning.",
        VERSION,
    )
