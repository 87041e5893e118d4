"""Compiling and caching. None of this needs a GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tetrad import cache, cli
from tetrad.backends.cuda import compiler, programs
from tetrad.backends.cuda.designs import WGMMA
from tetrad.bench import floors
from tetrad.formats import ALL_SCHEMES, SCHEMES, Scheme

import samples

try:
    compiler.nvrtc_version()
except compiler.CompileError as error:
    if os.environ.get("CI"):
        raise
    pytest.skip(str(error), allow_module_level=True)

FP8_SCHEMES = "int4_g32_w4a8", "int4_g32", "mxfp4_w4a8"
TOY = compiler.Program("toy", 'extern "C" __global__ void toy(int* p) { *p = 1; }')


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TETRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_clean(program):
    binary = compiler.build(program, "sm_90a")
    memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", binary.log)
    assert binary.cubin.startswith(b"\x7fELF") and set(memory) == {"0"}, binary.log
    assert not re.search(r"C75\d\d|serialized|warning", binary.log), binary.log
    assert (
        program.name in ("routing", "read", "quantize", "quantize_w4a8") or "Used 168 registers" in binary.log
    )  # what setmaxnreg shares out
    return binary


def test_int4_compiles_without_spills_or_serialised_wgmma(folder, capsys, thorough):
    only = [] if thorough else ["--activation", "situ"]
    everything = programs.everything(WGMMA, [Scheme()], torch.bfloat16, *only[1:])
    assert cli.main(["compile", "--arch", "sm_90", *only]) == 0
    assert capsys.readouterr().out.count("compiled in") == len(everything) == len(list(folder.iterdir()))
    assert all(assert_clean(program).cached for program in everything)
    assert_clean(floors.read_program())


def test_the_other_decodes_compile_as_cleanly(thorough):
    layers = [programs.layer(WGMMA, SCHEMES[scheme], dtype, "silu", True) for scheme, dtype in samples.COVERING[1:]]
    fp8 = [programs.layer(WGMMA, ALL_SCHEMES[name], torch.bfloat16, "silu", True, True) for name in FP8_SCHEMES]
    chosen = layers + fp8 if thorough else [layers[-1], fp8[0]]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_clean, [*chosen, programs.quantize(WGMMA, False), programs.quantize(WGMMA, True)]))


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), samples.KINDS, ids=str)
def test_every_format_compiles_as_cleanly(scheme, dtype):
    """This needs no GPU, but the tests that do have filled the cache."""
    kind = WGMMA, SCHEMES[scheme], dtype
    for program in programs.gemm(*kind), programs.dense(*kind), programs.layer(*kind, "silu", True):
        assert_clean(program)
    if scheme != "nvfp4":
        for_fp8 = WGMMA, SCHEMES[scheme].packed_for("fp8"), dtype
        assert_clean(programs.gemm(*kind, True)), assert_clean(programs.gemm(*for_fp8, True))
        assert_clean(programs.layer(*for_fp8, "silu", True, True))


def test_compile_takes_formats_a_dtype_and_an_activation(folder, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(b"", "", cached=False))
    arguments = "compile --format nvfp4 --format int4_row_zeros --dtype float16 --activation situ"
    assert cli.main(arguments.split()) == 0
    names = {
        f"{kind}_{scheme}_f16" for kind in ("gemm", "dense", "layer_situ") for scheme in ("nvfp4", "int4_row_zeros")
    }
    assert set(re.findall(r"(\w+): compiled", capsys.readouterr().out)) == {"routing", *names}


def test_compile_for_fp8_activations(folder, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(b"", "", cached=False))
    arguments = ["compile", "--input-format", "fp8", "--activation", "silu"]
    assert cli.main([*arguments, "--format", "int4_g32", "--format", "mxfp4_w4a8"]) == 0
    kinds = "gemm", "dense", "layer_silu", "layer_silu_ungated"
    names = {f"{kind}_{scheme}_bf16_fp8" for kind in kinds for scheme in FP8_SCHEMES}
    names |= {"routing", "quantize", "routing_w4a8", "quantize_w4a8"}
    assert set(re.findall(r"(\w+): compiled", capsys.readouterr().out)) == names
    for more, message in (
        (["--format", "nvfp4"], "but --format is nvfp4"),
        (["--arch", "sm_100"], "only for --arch sm_90"),
    ):
        assert cli.main([*arguments, *more]) == 1 and message in capsys.readouterr().err


def test_a_compiler_that_serialises_wgmma_is_reported(folder, monkeypatch):
    log = "(C7515) Potential Performance Loss: wgmma.mma_async instructions are serialized due to"
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(b"", log, cached=False))
    for cached in False, True:
        with pytest.warns(RuntimeWarning, match="serialises the wgmma instructions of toy, which is slow"):
            assert compiler.build(TOY, "sm_90a").cached == cached


def test_the_key_covers_source_headers_and_architecture(folder):
    changed = compiler.Program("toy", TOY.source + " "), compiler.Program("toy", TOY.source, (("a.cuh", ""),))
    assert not any(compiler.build(program, "sm_90a").cached for program in (TOY, *changed))
    assert not compiler.build(TOY, "sm_80").cached and compiler.build(TOY, "sm_90a").cached


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"x" * 9])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    first = compiler.build(TOY, "sm_90a")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    second = compiler.build(TOY, "sm_90a")
    assert not second.cached and second.cubin == first.cubin and compiler.build(TOY, "sm_90a").cached


def test_a_failed_compile_shows_its_log_and_is_not_cached(folder):
    with pytest.raises(compiler.CompileError, match='identifier "nonsense" is undefined'):
        compiler.build(compiler.Program("broken", "__global__ void f() { nonsense; }"), "sm_90a")
    assert not folder.exists()


def test_a_cache_that_cannot_be_written(folder, capsys, monkeypatch):
    folder.touch()  # a file in the way stops even root
    monkeypatch.setattr(programs, "everything", lambda *_: [TOY])
    with pytest.warns(RuntimeWarning, match="TETRAD_CACHE_DIR"):
        assert compiler.build(TOY, "sm_90a").cubin
        assert cli.main(["compile"]) == 1
    assert "cannot write the kernel cache" in capsys.readouterr().err


def test_the_default_folder_and_a_user_without_a_home(monkeypatch, tmp_path):
    def no_home():
        raise RuntimeError

    monkeypatch.delenv("TETRAD_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "tetrad"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder() == Path.home() / ".cache" / "tetrad"
    monkeypatch.setattr(Path, "home", no_home)
    with pytest.warns(RuntimeWarning, match="no home"):
        assert compiler.build(TOY, "sm_90a").cubin


RANK = """
import hashlib, sys
from tetrad.backends.cuda import compiler, designs, programs
print("ready", flush=True)
sys.stdin.readline()
print(hashlib.sha256(compiler.build(programs.routing(designs.WGMMA), "sm_90a").cubin).hexdigest())
"""


def test_eight_ranks_start_at_once_and_one_is_killed(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], **pipes) for _ in range(8)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 8
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    with pytest.raises(subprocess.TimeoutExpired):
        ranks[0].wait(0.1)
    ranks[0].kill()
    digests = {rank.communicate(timeout=200)[0] for rank in ranks}
    assert [rank.returncode for rank in ranks[1:]] == [0] * 7 and len(digests - {""}) == 1
    assert compiler.build(programs.routing(WGMMA), "sm_90a").cached
