"""tools/bench_vllm. The stock kernels cannot run on a CPU."""

import contextlib
import io
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

TOOL = Path(__file__).parents[3] / "tools/bench_vllm"
sys.path.insert(0, str(TOOL))
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

import compare  # noqa: E402
from side import Load  # noqa: E402


def printed_by(*arguments):
    compare.SIDE[1] = str(Path(__file__).with_name("bench_side.py"))
    with mock.patch.object(sys, "argv", ["compare", *arguments]), contextlib.redirect_stdout(io.StringIO()) as text:
        compare.main()
    return text.getvalue()


def check_verdicts():
    def side(speed, logprob):
        row = {"tokens_per_s": speed, "ms_per_token": 1}
        return {"kernel": "", "start_s": 1, "kv_memory": "", "rows": [row], "logprobs": [logprob] * 3}

    with contextlib.redirect_stdout(io.StringIO()) as text:
        compare.report({"stock": side(100, -1), "tetrad": side(125, -1.01)}, [Load(1, 8, 8, 1)])
    assert "1.25x" in text.getvalue()
    with pytest.raises(SystemExit, match="do not compute the same model"):
        compare.report({"stock": side(100, -1), "tetrad": side(125, -2)}, [Load(1, 8, 8, 1)])
    with pytest.raises(SystemExit, match="same experts"):
        compare.check_routing([[[0, 1 + token % 7]] for token in range(16)], 8)
