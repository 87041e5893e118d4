"""tools/bench_vllm. The stock kernels cannot run on a CPU."""

import contextlib
import gzip
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

TOOL = Path(__file__).parents[3] / "tools/bench_vllm"
sys.path.insert(0, str(TOOL))
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

import compare  # noqa: E402
import kernel_shares  # noqa: E402
from side import Load, steady_row  # noqa: E402


def printed_by(*arguments):
    compare.SIDE[1] = str(Path(__file__).with_name("bench_side.py"))
    with mock.patch.object(sys, "argv", ["compare", *arguments]), contextlib.redirect_stdout(io.StringIO()) as text:
        compare.main()
    return text.getvalue()


def check_verdicts():
    def side(speed, logprob):
        row = {"tokens_per_s": speed, "ms_per_token": 1}
        return {"kernel": "", "start_s": 1, "kv_gib": None, "rows": [row], "logprobs": [logprob] * 3}

    with contextlib.redirect_stdout(io.StringIO()) as text:
        compare.report(
            {"stock": side(100, -1), "tetrad": side(125, -1.01)}, [Load(1, 8, 8, 1)], compare.MAX_SEEDED_DISTANCE
        )
    assert "1.25x" in text.getvalue()
    with pytest.raises(SystemExit, match="do not compute the same model"):
        compare.report(
            {"stock": side(100, -1), "tetrad": side(125, -1.03)}, [Load(1, 8, 8, 1)], compare.MAX_SEEDED_DISTANCE
        )
    with pytest.raises(SystemExit, match="same experts"):
        compare.check_routing([[[0, 1 + token % 7]] for token in range(16)], 8)
    compiling = mock.Mock(**{"measure.side_effect": [{"tokens_per_s": speed} for speed in (40, 80, 100, 99, 500)]})
    assert steady_row(compiling, Load(1, 8, 8, 1)) == {"tokens_per_s": 100, "runs": 4}
    starts = [{"start_s": n, "rows": [{"tokens_per_s": 10 + n}, {"tokens_per_s": 10 - n}]} for n in (1, 2)]
    assert compare.best_of(starts) == {"start_s": 1, "rows": [{"tokens_per_s": 12}, {"tokens_per_s": 9}]}


def check_log():
    chosen = "moe | 48 | HummingIndexedExperts [w=float4e0m3, a=none]\n"
    estimate, final = "Available KV cache memory: 76.77 GiB\n", "Extended KV cache to 33904 blocks (74.50 GiB).\n"
    assert compare.from_log(2 * chosen + estimate + final) == {"kernel": "HummingIndexedExperts", "kv_gib": 74.5}
    assert compare.from_log(estimate) == {"kernel": "not logged", "kv_gib": 76.77}
    assert compare.from_log(chosen)["kv_gib"] is None


def check_shares(folder):
    """The second kernel starts early, and waits for the first."""
    spans = [("a", "kernel", 0, 4), ("b", "kernel", 1, 5), ("launch", "cpu_op", 0, 50), ("a", "kernel", 7, 3)]
    events = [dict(zip(("name", "cat", "ts", "dur"), each, strict=True)) for each in spans]
    (trace := Path(folder, "trace.json.gz")).write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    assert kernel_shares.of_trace(trace, is_decoding=False) == {"a": 0.7, "b": 0.2, kernel_shares.IDLE: 0.1}
    assert compare.tetrad_share({"tetrad_layer": 0.125, "attention": 0.375, kernel_shares.IDLE: 0.5}) == 0.25
