"""One start of vLLM, and its figures as JSON. compare.py runs this with and without Tetrad."""

import base64
import contextlib
import io
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import kernel_shares
import numpy
import seeded  # noqa: F401  # each of the engine's processes imports this script, and so gets the load format

SERVE = [sys.executable, __file__, "serve"]
_PROBES, _PROBE_TOKENS = 4, 32
_PROFILED_STEPS = 18
_NOTABLE_GAIN = 1.03  # of a run over the one before; less is noise


class Load(NamedTuple):
    """Of one row of figures."""

    concurrency: int
    input_tokens: int
    output_tokens: int
    rounds: int  # of that many requests


def _prompts(count: int, tokens: int, vocabulary: int, seed: int) -> list[list[int]]:
    prompts: list[list[int]] = numpy.random.default_rng(seed).integers(vocabulary, size=(count, tokens)).tolist()
    return prompts


class Server:
    """vLLM's HTTP server, driven by its own benchmark client."""

    def __init__(self, model: str, port: int) -> None:
        self._model, self._address = model, f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    @classmethod
    @contextlib.contextmanager
    def started(cls, model: str, options: list[str]) -> Iterator["Server"]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = cls(model, port)
        with subprocess.Popen([*SERVE, model, "--host", "127.0.0.1", "--port", str(port), *options]) as process:
            try:
                while not server._is_up():
                    if process.poll() is not None:
                        raise RuntimeError(f"vLLM ended with status {process.returncode}")
                    time.sleep(0.2)
                yield server
            finally:
                process.terminate()

    def _is_up(self) -> bool:
        with contextlib.suppress(OSError), self._open(f"{self._address}/health"):
            return True
        return False

    def measure(self, load: Load) -> dict[str, float]:
        """As `vllm bench serve` does."""
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        settings = {
            "model": self._model,
            "base-url": self._address,
            "dataset-name": "random",
            "random-input-len": load.input_tokens,
            "random-output-len": load.output_tokens,
            "max-concurrency": load.concurrency,
            "num-prompts": load.concurrency * load.rounds,
            "temperature": 0,
        }
        serve.add_cli_args(parser := FlexibleArgumentParser())
        result = serve.main(parser.parse_args(["--ignore-eos", *(f"--{key}={each}" for key, each in settings.items())]))
        if result["completed"] != settings["num-prompts"]:
            raise RuntimeError(f"only {result['completed']} of {settings['num-prompts']} requests completed")
        tokens = result["total_input_tokens" if load.output_tokens == 1 else "total_output_tokens"]
        return {"tokens_per_s": tokens / result["duration"], "ms_per_token": result["mean_tpot_ms"]}

    def probe(self, prompt: list[int]) -> tuple[list[float], Any]:
        """The log-probability of each of its tokens but the first; and if they are recorded, its experts."""
        request = {"model": self._model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
        (choice,) = json.loads(self._post("v1/completions", request))["choices"]
        steps, routes = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True), choice.get("routed_experts")
        experts = routes and numpy.load(io.BytesIO(base64.b64decode(routes)))
        return [step[str(token)]["logprob"] for token, step in steps], experts

    def record(self, prompts: list[list[int]], output_tokens: int) -> None:
        """Runs them under the engine's profiler."""
        request = {"model": self._model, "prompt": prompts, "max_tokens": output_tokens}
        self._post("start_profile", {})
        self._post("v1/completions", request | {"temperature": 0, "ignore_eos": True})
        self._post("stop_profile", {})

    def _post(self, path: str, body: dict[str, Any]) -> str:
        headers = {"Content-Type": "application/json"}
        with self._open(urllib.request.Request(f"{self._address}/{path}", json.dumps(body).encode(), headers)) as reply:
            return str(reply.read(), "utf-8")


class Offline:
    """vLLM's engine in this process, for a machine without the server's packages. Requests start together."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @classmethod
    @contextlib.contextmanager
    def started(cls, model: str, options: list[str]) -> Iterator["Offline"]:
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", model, *options])
        yield cls(LLM.from_engine_args(EngineArgs.from_cli_args(parsed)))

    def _generate(self, prompts: list[list[int]], **options: Any) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        return self._engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    def _seconds(self, load: Load, output_tokens: int) -> float:
        """Of a round."""
        seconds, vocabulary = 0.0, self._engine.model_config.get_vocab_size()
        for seed in range(load.rounds):
            prompts, start = _prompts(load.concurrency, load.input_tokens, vocabulary, seed), time.perf_counter()
            self._generate(prompts, max_tokens=output_tokens)
            seconds += time.perf_counter() - start
        return seconds / load.rounds

    def measure(self, load: Load) -> dict[str, float]:
        prefill = self._seconds(load, 1)
        if load.output_tokens == 1:
            return {"tokens_per_s": load.concurrency * load.input_tokens / prefill, "ms_per_token": 0}
        whole = self._seconds(load, load.output_tokens)
        per_token = (whole - prefill) / (load.output_tokens - 1)
        return {"tokens_per_s": load.concurrency * load.output_tokens / whole, "ms_per_token": 1e3 * per_token}

    def probe(self, prompt: list[int]) -> tuple[list[float], Any]:
        (reply,) = self._generate([prompt], max_tokens=1, prompt_logprobs=0)
        steps = zip(prompt[1:], reply.prompt_logprobs[1:], strict=True)
        return [step[token].logprob for token, step in steps], reply.outputs[0].routed_experts

    def record(self, prompts: list[list[int]], output_tokens: int) -> None:
        self._engine.start_profile()
        self._generate(prompts, max_tokens=output_tokens)
        self._engine.stop_profile()


def steady_row(engine: Server | Offline, load: Load) -> dict[str, float]:
    """The best of runs that go on until one gains little: the first ones may wait for the engine to compile kernels."""
    runs = [engine.measure(load), engine.measure(load)]
    while runs[-1]["tokens_per_s"] > _NOTABLE_GAIN * runs[-2]["tokens_per_s"]:
        runs.append(engine.measure(load))
    return max(runs, key=lambda run: run["tokens_per_s"]) | {"runs": len(runs)}


def _profile(engine: Server | Offline, load: Load, vocabulary: int, traces: Path) -> dict[str, float]:
    output_tokens = min(load.output_tokens, _PROFILED_STEPS)
    engine.record(_prompts(load.concurrency, load.input_tokens, vocabulary, seed=0), output_tokens)
    (trace,) = traces.glob("*rank0*.json.gz")
    shares = kernel_shares.of_trace(trace, is_decoding=output_tokens > 1)
    trace.unlink()
    return shares


def run(
    model: str, options: list[str], loads: list[list[int]], vocabulary: int, offline: bool, profile: bool, out: str
) -> None:
    with contextlib.ExitStack() as stack:
        traces = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = [*options, *([kernel_shares.profiler_option(traces)] if profile else [])]
        start = time.perf_counter()
        engine = stack.enter_context(Offline.started(model, options) if offline else Server.started(model, options))
        figures: dict[str, Any] = {"start_s": time.perf_counter() - start}
        probes = [engine.probe(prompt) for prompt in _prompts(_PROBES, _PROBE_TOKENS, vocabulary, seed=0)]
        figures["logprobs"] = [value for values, _ in probes for value in values]
        figures["experts"] = [token.tolist() for _, experts in probes if experts is not None for token in experts]
        figures["rows"] = [steady_row(engine, Load(*load)) for load in loads]
        # Last, because a process that has been profiled launches more slowly.
        figures["profiles"] = [_profile(engine, Load(*load), vocabulary, traces) for load in loads if profile]
    Path(out).write_text(json.dumps(figures))


def main() -> None:
    if sys.argv[1] == "serve":
        from vllm.entrypoints.cli.main import main as vllm_command

        vllm_command()
    else:
        run(**json.loads(sys.argv[1]))


if __name__ == "__main__":
    main()
