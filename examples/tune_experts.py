"""Tunes LoRA adapters on a model's packed INT4 experts, on a text file such as Newton's Opticks.

    python examples/tune_experts.py opticks.txt --out granite-opticks

With --unpacked, the same steps run on an ordinary model that holds the same rounded weights, to compare the losses.
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import tetrad

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def unpacked(name: str, dtype: str, device: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith(tuple(EXPERTS)):
            parameter.copy_(tetrad.quantize(parameter, "int4").dequantize(parameter.dtype))
    model.gradient_checkpointing_enable()  # PEFT would keep a second copy of every layer's experts
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--out", type=Path, help="a folder for the adapter")
    parser.add_argument("--unpacked", choices=["bfloat16", "float32"], help="the type of that model")
    args = parser.parse_args()

    text = " ".join(args.text.read_text(encoding="utf-8").split())
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < args.steps * args.tokens:
        parser.error(f"{args.text} has {len(tokens)} tokens, but the steps need {args.steps * args.tokens}")
    windows = tokens[: len(tokens) // args.tokens * args.tokens].view(-1, 1, args.tokens)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.unpacked:
        model = unpacked(args.model, args.unpacked, device)
    else:
        model = tetrad.from_pretrained(args.model, quantize="int4", device=device)

    torch.manual_seed(0)
    order = torch.randperm(len(windows))[: args.steps]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=EXPERTS)
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4)
    model.train()
    for step, window in enumerate(windows[order].to(device)):
        loss = model(window, labels=window, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
