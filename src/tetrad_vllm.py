"""vLLM's entry point. Every vLLM process calls it, so it lies outside the package and imports nothing while off."""

import os


def register() -> None:
    switch = os.environ.get("TETRAD_VLLM", "").strip().lower()
    if switch in ("", "0", "false"):
        return
    if switch not in ("auto", "1", "true", "force"):
        raise ValueError(f"TETRAD_VLLM must be 0, auto, 1 or force, got {switch!r}")
    from tetrad.integrations.vllm import install

    install("1" if switch == "true" else switch)
