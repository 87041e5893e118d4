import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tetrad import cli
from tetrad.bench.runner import Row, Runner
from tetrad.cli import bench
from tetrad.runtime import choice
from tetrad.specs.chips import CHIPS

from support import samples, writers


def test_importing_touches_no_gpu_and_writes_nothing(tmp_path):
    check = "import sys, torch, tetrad; assert not torch.cuda.is_initialized(); print(*sys.modules)"
    environment = {**os.environ, "HOME": str(tmp_path), "TETRAD_CACHE_DIR": str(tmp_path / "cache")}
    modules = subprocess.check_output([sys.executable, "-c", check], env=environment, cwd=tmp_path, text=True).split()
    assert "tetrad.api.experts" in modules and "tetrad.backends.cuda" not in modules
    assert not list(tmp_path.iterdir())


def test_info(capsys):
    assert cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "runs pytorch" in printed and "not wgmma: it needs a Hopper GPU" in printed and "4096 experts" in printed
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    for arch, chip in CHIPS.items():
        assert any(line.startswith(f"{chip.products} {arch} {choice.default_for(arch).name}") for line in lines)


def test_bench_saves_its_rows(tmp_path, capsys):
    assert cli.main(["bench", "--burst", "--only", " 128 tokens", "--json", str(tmp_path / "rows.json")]) == 0
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert all(word in printed for word in ("us", "GB/s", "TFLOP/s", "of floor", "All 2 cases passed"))
    assert [len(row["us"]["tetrad"]) for row in rows] == [1, 2] and rows[0]["flops"] == rows[1]["flops"]
    assert all(0 < row["error"]["tetrad"] < 1.2e-2 and row["floor_us"] >= row["read_us"] > 0 for row in rows)


def test_bench_says_which_backend_is_fastest():
    us = {"tetrad": [10], "humming": [1], "mma": [9], "mma:sm_80": [2]}
    rows = [{"case": "few", "us": us | {"triton": [9.9]}}, {"case": "many", "us": us | {"triton": [5]}}]
    assert list(bench._fastest_backends([*rows, {"case": "alone", "us": {"tetrad": [1]}}], "mma")) == [
        "few: keep the default, mma",
        "many: TETRAD_BACKEND=triton is 2.00x as fast as the default, mma",
    ]


@pytest.mark.parametrize("us", [7 * 10.0**power for power in range(-1, 10)])
def test_bench_keeps_its_columns_apart(us):
    row = Row("case", {"tetrad": [us, us], "humming": [us, us]}, {"tetrad": 2e-3}, 1234567, 1234567, us, us)
    assert len(bench._line(row, 4).replace(" / ", "/").split()) == 8


def test_bench_saves_each_row_before_it_starts_the_next(tmp_path, monkeypatch):
    path, saved, run = tmp_path / "rows.json", [], Runner.run

    def watched(*arguments):
        for row in run(*arguments):
            yield row
            saved.append(len(json.loads(path.read_text())["rows"]))

    monkeypatch.setattr(Runner, "run", watched)
    assert cli.main(["bench", "--burst", "--only", "per expert", "--json", str(path)]) == 0 and saved == [1, 2]


def test_bench_on_checkpoints(sample_checkpoint, capsys):
    assert cli.main(["bench", str(sample_checkpoint), "--burst"]) == 0
    assert "cases passed" in capsys.readouterr().out


@pytest.mark.parametrize("of_a_checkpoint", [False, True])
def test_bench_at_the_token_counts_asked_for(tmp_path, of_a_checkpoint):
    source = [str(writers.save(tmp_path, *writers.checkpoint(samples.layer_weights(4, 64, 64))))] * of_a_checkpoint
    assert cli.main(["bench", *source, "--burst", "--tokens", "3, 1,3", "--json", str(tmp_path / "rows.json")]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["case"].partition(" layer, ")[2] for row in rows] == ["3 tokens", "1 token"]


def test_bench_on_one_rank_of_a_checkpoint(tmp_path, capsys):
    writers.save(tmp_path, *writers.checkpoint(samples.layer_weights(4, 128, 128)))
    assert cli.main(["bench", str(tmp_path), "--ep", "2", "--tp", "2", "--burst"]) == 0
    assert "cases passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench /no/such/folder", "neither a folder nor a hub id"),
        ("bench --layer 3", "need a checkpoint"),
        ("bench folder --suite gemm", "cannot be combined"),
        ("bench --suite gemm --tokens 1", "cannot be combined"),
        *((f"bench --tokens={text}", "--tokens must be") for text in ("", "0", "1,,2", "-1", "1.5", "many", "65537")),
        ("bench --only nothing", "matches no case"),
        ("bench --json /no/such/folder/rows.json", "--json"),
        ("bench --suite gemm --input-format nvfp4", "cannot be combined"),
        ("bench --backend fastest", "--backend must be one of wgmma"),
        ("bench --backend mma:sm_1", "--backend must be one of wgmma"),
        ("compile --format iq4 --input-format fp8", "--input-format"),
        ("compile --arch sm_75", "sm_75 has no kernels"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert cli.main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ("--quantize int4", {}, "leave --quantize out"),
        ("--ep 9", {}, "--ep, for 4 experts.*give --tp the other ranks"),
        ("--tp 0", {}, "--tp must be between"),
        ("--layer -1", {}, "--layer must be between"),
        ("--input-format nvfp4", {}, "--input-format"),
        ("", {"swiglu_limits": [0, 7]}, "pass --activation silu --limit 7$"),
        ("", {"hidden_act": "relu"}, "pass --activation$"),
        ("", {"quantization_config": {"quant_method": "hqq"}}, "with --quantize$"),
    ],
)
def test_messages_name_flags(tmp_path, capsys, flags, settings, message):
    config, tensors = writers.checkpoint(samples.layer_weights(4, 128, 128))
    (folder := tmp_path / "quantize=").mkdir()
    assert cli.main(["bench", str(writers.save(folder, config | settings, tensors)), *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line) and not re.search(r"\w=|input_format", line.replace(str(folder), ""))
    assert str(tmp_path) not in line or str(folder) in line


def test_the_flags_that_a_refusal_suggests_work(tmp_path):
    config, tensors = writers.checkpoint(samples.layer_weights(4, 128, 128))
    source = str(writers.save(tmp_path, config | {"swiglu_limits": [0, 7]}, tensors))
    assert cli.main(["bench", source, "--activation", "silu", "--limit", "7", "--burst", "--only", " 1 token"]) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")
def test_a_gpu_backend_on_a_cpu_is_not_dropped_in_silence(capsys):
    assert cli.main(["bench", "--backend", "mma", "--burst", "--only", " 1 token"]) == 0
    assert "--backend mma is for a GPU" in capsys.readouterr().err


def test_a_failed_write_leaves_the_rows_that_were_saved(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "rows.json").write_text("earlier")
    (link := tmp_path / "link.json").symlink_to(path)
    arguments = ["bench", "--burst", "--only", " 1 token", "--json", str(link)]

    def fill_the_disk(file, data):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", fill_the_disk)
        assert cli.main(arguments) == 1
    assert path.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
    assert cli.main(arguments) == 0 and link.is_symlink() and json.loads(path.read_text())["rows"]


@pytest.mark.parametrize("moment", ["importing", "running"])
def test_ctrl_c_prints_no_traceback(moment):
    announce = (
        "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'torch._C' and print(flush=True))"
    )
    code = f"import sys, tetrad_command; {announce if moment == 'importing' else 0}; sys.exit(tetrad_command.main())"
    process = subprocess.Popen(
        [sys.executable, "-c", code, "bench"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
