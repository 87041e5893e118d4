"""SGLang's entry point. Every SGLang process calls it, so it lies outside the package and imports nothing while off."""

import os


def register() -> None:
    switch = os.environ.get("TETRAD_SGLANG", "").strip().lower()
    if switch in ("", "0", "false"):
        return
    try:
        if switch not in ("auto", "1", "true", "force"):
            raise ValueError(f"TETRAD_SGLANG must be 0, auto, 1 or force, got {switch!r}")
        from tetrad.integrations.sglang import install

        install("1" if switch == "true" else switch)
    except Exception as error:  # SGLang would only log it, and serve with its stock kernels
        raise SystemExit(f"Tetrad's SGLang plugin cannot start: {type(error).__name__}: {error}") from error
