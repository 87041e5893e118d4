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

import numpy
import seeded  # noqa: F401  # each of the engine's processes imports this script, and so gets the load format

SERVE = [sys.executable, __file__, "serve"]
_PROBES, _PROBE_TOKENS = 4, 32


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
        settings = {
            "model": self._model,
            "base-url": self._address,
            "dataset-name": "random",
            "random-input-len": load.input_tokens,
            "random-output-len": load.output_tokens,
            "max-concurrency": load.concurrency,
            "num-warmups": load.concurrency,
            "num-prompts": load.concurrency * load.rounds,
            "temperature": 0,
        }
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--ignore-eos"]
            command += ["--save-result", f"--result-dir={folder}", "--result-filename=result.json"]
            subprocess.run([*command, *(f"--{name}={value}" for name, value in settings.items())], check=True)
            result = json.loads((Path(folder) / "result.json").read_text())
        if result["completed"] != settings["num-prompts"]:
            raise RuntimeError(f"only {result['completed']} of {settings['num-prompts']} requests completed")
        tokens = result["total_input_tokens" if load.output_tokens == 1 else "total_output_tokens"]
        return {"tokens_per_s": tokens / result["duration"], "ms_per_token": result["mean_tpot_ms"]}

    def probe(self, prompt: list[int]) -> tuple[list[float], Any]:
        """The log-probability of each of its tokens but the first; and if they are recorded, its experts."""
        body = json.dumps({"model": self._model, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}).encode()
        request = urllib.request.Request(f"{self._address}/v1/completions", body, {"Content-Type": "application/json"})
        with self._open(request) as response:
            (choice,) = json.load(response)["choices"]
        steps, routes = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True), choice.get("routed_experts")
        experts = routes and numpy.load(io.BytesIO(base64.b64decode(routes)))
        return [step[str(token)]["logprob"] for token, step in steps], experts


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
        """Of a round, after one that warms up."""
        times, vocabulary = [], self._engine.model_config.get_vocab_size()
        for seed in range(load.rounds + 1):
            prompts, start = _prompts(load.concurrency, load.input_tokens, vocabulary, seed), time.perf_counter()
            self._generate(prompts, max_tokens=output_tokens)
            times.append(time.perf_counter() - start)
        return sum(times[1:]) / load.rounds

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


def run(model: str, options: list[str], loads: list[list[int]], vocabulary: int, offline: bool, out: str) -> None:
    start = time.perf_counter()
    with (Offline if offline else Server).started(model, options) as engine:
        figures: dict[str, Any] = {"start_s": time.perf_counter() - start}
        probes = [engine.probe(prompt) for prompt in _prompts(_PROBES, _PROBE_TOKENS, vocabulary, seed=0)]
        figures["logprobs"] = [value for values, _ in probes for value in values]
        figures["experts"] = [token.tolist() for _, experts in probes if experts is not None for token in experts]
        figures["rows"] = [engine.measure(Load(*load)) for load in loads]
    Path(out).write_text(json.dumps(figures))


def main() -> None:
    if sys.argv[1] == "serve":
        from vllm.entrypoints.cli.main import main as vllm_command

        vllm_command()
    else:
        run(**json.loads(sys.argv[1]))


if __name__ == "__main__":
    main()
