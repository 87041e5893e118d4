import json
import os
import subprocess
import sys

import pytest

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
