"""A few layers of Qwen3-30B-A3B, with random weights, through transformers: Tetrad beside the stock BF16 paths."""

import argparse
import functools
import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tetrad

CONFIG = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
CONTEXT, STEPS, PREFILL = 128, 32, 2048


def seconds(run: Callable[[], object], repeats: int = 5) -> float:
    """The median, after a warm-up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[repeats // 2]


def prefill(model: Any) -> float:
    ids = torch.randint(model.config.vocab_size, (1, PREFILL), device="cuda")
    return PREFILL / seconds(lambda: model(ids, logits_to_keep=1))


def decode(model: Any, batch: int, graph: bool) -> float:
    """Greedy steps on a static cache. With `graph`, each step is one CUDA graph, which takes the host out."""
    slots = torch.arange(CONTEXT + 8 * STEPS, device="cuda")
    cache = transformers.StaticCache(config=model.config, max_cache_len=len(slots))
    ids = torch.randint(model.config.vocab_size, (batch, CONTEXT), device="cuda")
    for chunk in ids.split(16, 1):  # batched_mm copies weights for each route, and cannot take many at once
        model(chunk, past_key_values=cache, logits_to_keep=1)
    token, position = ids[:, -1:].clone(), torch.full((batch, 1), CONTEXT, device="cuda")

    def step() -> None:
        mask = (slots <= position)[:, None, None]
        logits = model(token, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    step()
    run: Callable[[], None] = step
    if graph:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            step()
        run = captured.replay
    return batch * STEPS / seconds(lambda: [run() for _ in range(STEPS)])


def measure(name: str, load: Callable[[], Any], graphs: bool = True) -> None:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, model = torch.cuda.memory_allocated(), load()
    row = {"path": name, "bytes": torch.cuda.memory_allocated() - before}
    row["load_peak"] = torch.cuda.max_memory_allocated() - before
    cases = {f"decode_{batch}{'_graph' * graph}": (batch, graph) for batch in (1, 16) for graph in {False, graphs}}
    runs = {case: functools.partial(decode, model, *arguments) for case, arguments in cases.items()}
    for case, run in (runs | {"prefill": functools.partial(prefill, model)}).items():
        try:
            row[case] = round(run())
        except torch.OutOfMemoryError:
            row[case] = None
    print(row, flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--format", default="int4")
    args = parser.parse_args()
    config = transformers.Qwen3MoeConfig(**CONFIG, num_hidden_layers=args.layers)

    def stock(path: str) -> Any:
        torch.manual_seed(0)
        with torch.device("cuda"):
            auto = transformers.AutoModelForCausalLM
            return auto.from_config(config, dtype=torch.bfloat16, experts_implementation=path).eval()

    # The eager path reads its routing on the host, so it cannot be captured.
    for path in "eager", "batched_mm", "grouped_mm":
        measure(path, functools.partial(stock, path), graphs=path != "eager")
    with tempfile.TemporaryDirectory() as folder:
        stock("eager").save_pretrained(folder)
        measure(args.format, functools.partial(tetrad.from_pretrained, folder, quantize=args.format))


if __name__ == "__main__":
    main()
