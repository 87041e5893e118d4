"""Starts vLLM on one GPU, stock and with Tetrad, and compares what a client sees.

    python tools/bench_vllm/compare.py path/to/checkpoint
    python tools/bench_vllm/compare.py tools/bench_vllm/configs/qwen3-30b.json  # with seeded weights

Arguments that it does not know go to vLLM.
"""

import argparse
import collections
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import kernel_shares
import seeded
import transformers
from side import Load

SIDE = [sys.executable, str(Path(__file__).with_name("side.py"))]
SWITCHES = {"stock": "0", "tetrad": "1"}  # of TETRAD_VLLM
MAX_LOGPROB_DISTANCE = 0.05  # the median's; a near tie in a router may move single tokens further
MAX_SEEDED_DISTANCE = 0.02  # in narrow copies of the three configs, rounding gives 0.008, and swapping gate and up 0.04
MAX_EXPERT_SHARE = 0.5  # of the tokens that one expert gets, beyond its even share
_KERNEL = r"Tetrad: routed experts \(.*?\) run on its \w+ backend|\w+Experts\w*(?= \[w=)|Using .* MoE .*backend"
_KV_GIB = r"(?:Available KV cache memory: |Extended KV cache to \d+ blocks \()([\d.]+) GiB"
_PREFILLS_PER_ROUND = 4  # one is too short to time alone
_KEPT_KERNELS = 6  # of each row's profile, in summary.json
Figures = dict[str, Any]


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="a checkpoint's folder or hub id; or a config's JSON file")
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 8, 64], help="a row of decoding for each")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--prefill", type=int, default=8192, help="the tokens of the row for prefill")
    parser.add_argument("--rounds", type=int, default=4, help="of requests in each row")
    parser.add_argument("--starts", type=int, default=1, help="of each side, in turns; each row's best counts")
    parser.add_argument("--sides", nargs="+", choices=SWITCHES, default=list(SWITCHES))
    parser.add_argument("--offline", action="store_true", help="use the engine without its HTTP server")
    parser.add_argument("--profile", action="store_true", help="also record each kernel's share of each row's time")
    parser.add_argument("--out", type=Path, default=Path("bench_vllm"), help="a folder for the logs and the figures")
    args, options = parser.parse_known_args()
    for name in "rounds", "starts":
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return args, options


def start(name: str, side: str, out: Path, **job: Any) -> Figures:
    """Runs side.py, and adds what the engine's log says."""
    log, result = out / f"{name}.log", out / f"{name}.json"
    print(f"Starting vLLM; its log is {log}", flush=True)
    environment = os.environ | {"TETRAD_VLLM": SWITCHES[side], "VLLM_NO_USAGE_STATS": "1"}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(out.resolve() / f"{name}_inductor")  # or the second would start sooner
    with log.open("w") as file:
        command = [*SIDE, json.dumps(job | {"out": str(result)})]
        if subprocess.run(command, env=environment, stdout=file, stderr=subprocess.STDOUT).returncode:
            sys.exit(f"vLLM failed; see {log}")
    figures: Figures = json.loads(result.read_text()) | from_log(log.read_text(errors="replace"))
    if side == "tetrad" and "Tetrad" not in figures["kernel"]:
        sys.exit(f"Tetrad took no layer; {log} says why")
    return figures


def from_log(log: str) -> Figures:
    """The last size of the KV cache counts: the first is an estimate, from before the CUDA graphs took their memory."""
    kernels, sizes = dict.fromkeys(re.findall(_KERNEL, log)), re.findall(_KV_GIB, log)
    return {"kernel": "; ".join(kernels) or "not logged", "kv_gib": float(sizes[-1]) if sizes else None}


def best_of(starts: list[Figures]) -> Figures:
    """One side's first start, with the best rows of all. A shared host's speed differs from start to start."""
    by_load = zip(*(each["rows"] for each in starts), strict=True)
    return starts[0] | {"rows": [max(rows, key=lambda row: row["tokens_per_s"]) for rows in by_load]}


def check_routing(experts: list[list[list[int]]], count: int) -> Figures:
    """By token, layer and slot. A dense layer lists one expert in all its slots."""
    layers = [layer for layer in zip(*experts, strict=True) if len(set(layer[0])) == len(layer[0])]
    visits = [collections.Counter(expert for token in layer for expert in token) for layer in layers]
    busiest, even = max(max(each.values()) for each in visits) / len(experts), len(experts[0][0]) / count
    used = min(map(len, visits))
    print(f"Routing: each layer uses {used} or more of {count} experts; one's largest share of tokens is {busiest:.0%}")
    if busiest > even + MAX_EXPERT_SHARE:
        sys.exit("The seeded weights send too many tokens to the same experts")
    return {"experts": count, "fewest_used": used, "largest_share": busiest}


def tetrad_share(shares: dict[str, float]) -> float:
    """Of the time in which some kernel runs: the profiler slows the host, and so adds to the rest."""
    own = sum(share for kernel, share in shares.items() if kernel.startswith("tetrad_"))
    return own / (1 - shares.get(kernel_shares.IDLE, 0))


def logprob_distance(sides: dict[str, Figures]) -> dict[str, float]:
    distances = [abs(a - b) for a, b in zip(*(each["logprobs"] for each in sides.values()), strict=True)]
    return {"median": statistics.median(distances), "largest": max(distances)}


def report(sides: dict[str, Figures], loads: list[Load], max_distance: float) -> None:
    for name, figures in sides.items():
        memory = "not logged" if figures["kv_gib"] is None else f"{figures['kv_gib']} GiB"
        print(f"{name}: {figures['kernel']}. Start {figures['start_s']:.0f} s, KV memory {memory}")
    for index, load in enumerate(loads):
        is_prefill, rows = load.output_tokens == 1, {name: each["rows"][index] for name, each in sides.items()}
        cells = [f"prefill of {load.input_tokens}" if is_prefill else f"{load.concurrency} at once"]
        for name, row in rows.items():
            cells.append(
                f"{name} {row['tokens_per_s']:.0f} tokens/s" + f", {row['ms_per_token']:.2f} ms each" * (not is_prefill)
            )
        if len(rows) == 2:
            cells.append(f"{rows['tetrad']['tokens_per_s'] / rows['stock']['tokens_per_s']:.2f}x")
        if profiles := sides.get("tetrad", {}).get("profiles"):
            cells.append(f"{tetrad_share(profiles[index]):.0%} of its GPU time in Tetrad's kernels")
        print(" | ".join(cells))
    if len(sides) == 2:
        distance = logprob_distance(sides)
        print("Log-probabilities differ by {median:.3f} in the median, and {largest:.3f} at most".format(**distance))
        if not distance["median"] <= max_distance:
            sys.exit("The two sides do not compute the same model")


def summary(sides: dict[str, Figures], loads: list[Load]) -> Figures:
    """What is worth keeping: of a profile, its largest shares and the sum of Tetrad's."""
    kept: Figures = {"loads": [load._asdict() for load in loads], "sides": {}}
    for name, figures in sides.items():
        rows = [dict(row) for row in figures["rows"]]
        for row, shares in zip(rows, figures["profiles"], strict=False):
            row["tetrad_share"] = tetrad_share(shares)
            row["largest_shares"] = {kernel: round(shares[kernel], 4) for kernel in list(shares)[:_KEPT_KERNELS]}
        kept["sides"][name] = {key: figures[key] for key in ("kernel", "start_s", "kv_gib")} | {"rows": rows}
    if len(sides) == 2:
        kept["logprob_distance"] = logprob_distance(sides)
    return kept


def main() -> None:
    args, options = parse()
    loads = [Load(each, args.input_tokens, args.output_tokens, args.rounds) for each in args.concurrency]
    loads.append(Load(1, args.prefill, 1, _PREFILLS_PER_ROUND * args.rounds))
    longest = max(load.input_tokens + load.output_tokens for load in loads) + 64  # the client's prompts vary a little
    options = [
        "--no-enable-prefix-caching",
        f"--max-model-len={longest}",
        f"--max-num-batched-tokens={longest}",
        *options,
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    model, is_seeded = args.model, args.model.endswith(".json")
    if is_seeded:
        folder = args.out.resolve() / "seeded"  # not a temporary one: its path is in the key of vLLM's compiled graphs
        folder.mkdir(exist_ok=True)
        seeded.write_folder(Path(model), folder)
        model, options = str(folder), [*options, "--load-format=seeded"]
    settings, _ = transformers.PreTrainedConfig.get_config_dict(model)
    settings = settings.get("text_config", settings)
    job = {"model": model, "vocabulary": settings["vocab_size"], "offline": args.offline}
    kept: Figures = {"starts": args.starts}
    if is_seeded:  # recording the experts takes time, so it has a start of its own
        recording = [*options, "--enforce-eager", "--enable-prefix-caching", "--enable-return-routed-experts"]
        routed = start("routing", "tetrad", args.out, options=recording, loads=[], profile=False, **job)
        count = next(filter(None, map(settings.get, ("n_routed_experts", "num_experts", "num_local_experts"))))
        kept["routing"] = check_routing(routed["experts"], count)
    starts: dict[str, list[Figures]] = {side: [] for side in args.sides}
    for number, side in itertools.product(range(1, args.starts + 1), starts):
        name, profile = f"{side}_{number}", args.profile and number == 1  # best_of keeps only the first's
        starts[side].append(start(name, side, args.out, options=options, loads=loads, profile=profile, **job))
    sides = {side: best_of(each) for side, each in starts.items()}
    (args.out / "summary.json").write_text(json.dumps(kept | summary(sides, loads), indent=1) + "\n")
    report(sides, loads, MAX_SEEDED_DISTANCE if is_seeded else MAX_LOGPROB_DISTANCE)


if __name__ == "__main__":
    main()
