import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from support import samples, tiny_models, writers

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_expert_parallelism_on_two_gloo_ranks(tmp_path):
    writers.save(tmp_path, *writers.checkpoint(samples.layer_weights(5, 64, 32)))  # uneven shares
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", EXAMPLES / "expert_parallel.py", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=200).stdout
    errors = dict(re.findall(r"rank (\d): \d+ tokens, worst row (\S+)", output))
    assert sorted(errors) == ["0", "1"] and all(float(error) < 0.006 for error in errors.values())


def test_tuning_follows_the_unpacked_model(unpoisoned, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    tiny_models.qwen3()[0].bfloat16().save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda _: transformers.TokenizersBackend(tokenizer_object=words)
    )
    (text := tmp_path / "text").write_text(" ".join(f"w{index % 16}" for index in range(256)))

    def losses(*options):
        sizes = ["--steps", "8", "--tokens", "32"]
        monkeypatch.setattr(sys, "argv", ["tune", str(text), "--model", str(tmp_path), *sizes, *options])
        runpy.run_path(str(EXAMPLES / "tune_experts.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    packed = losses("--out", str(tmp_path / "adapter"))
    assert packed == pytest.approx(losses("--unpacked", "float32"), rel=0.02) and packed[-1] < 0.95 * packed[0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
