"""The perplexity of an unquantized model on a text, in BF16 and with its experts rounded to each 4-bit format."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import tetrad
from tetrad.formats import catalog, inputs
from tetrad.specs.chips import default_device


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window).loss.item() for window in windows.to(model.device)[:, None]]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048, help="in each window")
    parser.add_argument("--input-format", choices=inputs.NAMES, help="quantize the experts' activations too")
    parser.add_argument("--search", action="store_true", help="choose the scales by their error")
    args = parser.parse_args()
    text = " ".join(args.text.read_text(encoding="utf-8").split())
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    windows = tokens[: args.windows * args.tokens].view(args.windows, args.tokens)
    kind = inputs.kind_named(args.input_format)
    formats = [name for name, format in catalog.ROUNDED_FORMATS.items() if kind.meets(format)]
    for format in formats if kind.quantizes else [None, *formats]:
        if format is None:
            model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
            model.to(default_device())
        else:
            model = tetrad.from_pretrained(
                args.model, quantize=format, search=args.search, input_format=args.input_format, dtype=torch.bfloat16
            )
        print(
            f"{format or 'bf16'}: {perplexity(model, windows):.3f}, {model.get_memory_footprint() / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
