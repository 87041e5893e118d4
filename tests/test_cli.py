import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tetrad import cli
from tetrad.bench import cases, command, ours, timing, workloads
from tetrad.bench.runner import Row, Runner
from tetrad.target import default_device

import samples
import writers


def test_importing_touches_no_gpu_and_writes_nothing(tmp_path):
    check = "import sys, torch, tetrad; assert not torch.cuda.is_initialized(); print(*sys.modules)"
    environment = {**os.environ, "HOME": str(tmp_path), "TETRAD_CACHE_DIR": str(tmp_path / "cache")}
    modules = subprocess.check_output([sys.executable, "-c", check], env=environment, cwd=tmp_path, text=True).split()
    assert "tetrad.experts" in modules and "tetrad.backends.cuda" not in modules
    assert not list(tmp_path.iterdir())


def test_info(capsys):
    assert cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "runs pytorch" in printed and "not wgmma: it needs a Hopper GPU" in printed and "4096 experts" in printed


def test_bench_saves_its_rows(tmp_path, capsys):
    assert cli.main(["bench", "--burst", "--only", " 128 tokens", "--json", str(tmp_path / "rows.json")]) == 0
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert all(word in printed for word in ("us", "GB/s", "TFLOP/s", "of floor", "All 2 cases passed"))
    assert [len(row["us"]["tetrad"]) for row in rows] == [1, 2] and rows[0]["flops"] == rows[1]["flops"]
    assert all(0 < row["error"]["tetrad"] < 1.2e-2 and row["floor_us"] >= row["read_us"] > 0 for row in rows)


@pytest.mark.parametrize("us", [7 * 10.0**power for power in range(-1, 10)])
def test_bench_keeps_its_columns_apart(us):
    row = Row("case", {"tetrad": [us, us], "humming": [us, us]}, {"tetrad": 2e-3}, 1234567, 1234567, us, us)
    assert len(command._line(row, 4).replace(" / ", "/").split()) == 8


def test_bench_saves_each_row_before_it_starts_the_next(tmp_path, monkeypatch):
    path, saved, run = tmp_path / "rows.json", [], Runner.run

    def watched(*arguments):
        for row in run(*arguments):
            yield row
            saved.append(len(json.loads(path.read_text())["rows"]))

    monkeypatch.setattr(Runner, "run", watched)
    assert cli.main(["bench", "--burst", "--only", "per expert", "--json", str(path)]) == 0 and saved == [1, 2]


@samples.needs_shared
@pytest.mark.parametrize("name", ["ct_int4_kimi_k25", "awq_qwen3", "modelopt_nvfp4_split_scales", "gguf_mxfp4_gpt_oss"])
def test_bench_on_checkpoints(name, capsys):
    assert cli.main(["bench", str(samples.SHARED / name), "--burst"]) == 0
    assert "cases passed" in capsys.readouterr().out


@pytest.mark.parametrize("case", [cases.MODELS[1], cases.MODELS[4], cases.MODELS[8], cases.DENSE[0]])
def test_each_kind_of_case_is_checked_and_timed(case, monkeypatch):
    monkeypatch.setattr(workloads, "_COLD_BYTES", 1)
    shape, device = (
        replace(case.shape, experts=min(case.shape.experts, 8), hidden=256, intermediate=128),
        default_device(),
    )
    (row,) = Runner(device, timing.BURST, None).run(workloads.random_model(shape, device), [replace(case, shape=shape)])
    assert 0 < row.error["tetrad"] < 1.2e-2 and row.us["tetrad"][0] > 0


def test_bench_on_one_rank_of_a_checkpoint(tmp_path, capsys):
    writers.save(tmp_path, *writers.checkpoint(samples.layer_weights(4, 128, 128)))
    assert cli.main(["bench", str(tmp_path), "--ep", "2", "--tp", "2", "--burst"]) == 0
    assert "cases passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "spoil", [lambda out: out[-1].zero_(), lambda out: out.mul_(1.05), lambda out: out[0].fill_(torch.nan)]
)
def test_bench_fails_on_a_wrong_result(monkeypatch, capsys, spoil):
    prepare = ours.Tetrad.prepare

    def spoiled(self, work):
        call = prepare(self, work)
        return lambda: (call(), spoil(work.out))

    monkeypatch.setattr(ours.Tetrad, "prepare", spoiled)
    assert cli.main(["bench", "--burst", "--only", "indexed"]) == 1
    assert "tetrad is wrong on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench /no/such/folder", "neither a folder nor a hub id"),
        ("bench --layer 3", "need a checkpoint"),
        ("bench folder --suite gemm", "cannot be combined"),
        ("bench --only nothing", "matches no case"),
        ("bench --json /no/such/folder/rows.json", "--json"),
        ("bench --suite gemm --input-format nvfp4", "cannot be combined"),
        ("compile --arch sm_75", "sm_75 has no kernels"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert cli.main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
