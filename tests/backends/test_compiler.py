"""Compiling and caching. None of this needs a GPU."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tetrad import cli
from tetrad.backends import kernel_cache
from tetrad.backends.cuda import arguments, compiler, programs
from tetrad.backends.cuda.config import WGMMA_CONFIG
from tetrad.bench import floors
from tetrad.formats.base import Order
from tetrad.formats.catalog import ALL_SCHEMES, SCHEMES
from tetrad.formats.inputs import FP8_INPUT, UNQUANTIZED

from support import samples

try:
    compiler.nvrtc_version()
except compiler.CompileError as error:
    if os.environ.get("CI"):
        raise
    pytest.skip(str(error), allow_module_level=True)

FP8_SCHEMES = "int4_g32_w4a8", "int4_g32", "mxfp4_w4a8"
# Those that other cases here compile are left out.
OTHER_DECODES = [
    kind
    for kind in samples.COVERING
    if kind not in (("nvfp4", torch.float16), *((name, torch.bfloat16) for name in ("int4_g32", "affine4", "int8_g16")))
]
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
    is_gemm = program.name.startswith(("gemm", "dense", "layer"))
    assert not is_gemm or "Used 168 registers" in binary.log  # what setmaxnreg shares out
    return binary


def operands(*schemes, kind=UNQUANTIZED, dtype=torch.bfloat16):
    return programs.Operands(tuple(ALL_SCHEMES[name] for name in schemes), kind, dtype)


def layer(first, second, **options):
    return programs.layer(WGMMA_CONFIG, operands(first, second, **options), "silu", True)


@pytest.mark.parametrize("activation", ["situ", pytest.param(None, marks=pytest.mark.slow)])
def test_int4_compiles_without_spills_or_serialised_wgmma(folder, capsys, activation):
    everything = programs.everything(WGMMA_CONFIG, [SCHEMES["int4_g32"]], torch.bfloat16, activation)
    assert cli.main(["compile", "--arch", "sm_90", *(["--activation", activation] if activation else [])]) == 0
    assert capsys.readouterr().out.count("compiled in") == len(everything) == len(list(folder.iterdir()))
    assert all(assert_clean(program).cached for program in everything)


def test_the_small_kernels_compile_as_cleanly():
    for order in Order.FRAGMENTS, Order.TABLES:
        assert_clean(programs.quantize(WGMMA_CONFIG, order))
    assert_clean(floors.read_program()), assert_clean(floors.multiply_program())


@pytest.mark.parametrize(
    "program",
    [
        layer("nvfp4", "nvfp4", dtype=torch.float16),
        layer("int4_g32_w4a8", "int4_g32_w4a8", kind=FP8_INPUT),
        *(
            pytest.param(program, marks=pytest.mark.slow)
            for program in (
                *(layer(scheme, scheme, dtype=dtype) for scheme, dtype in OTHER_DECODES),
                *(layer(scheme, scheme, kind=FP8_INPUT) for scheme in FP8_SCHEMES[1:]),
                layer("affine4", "int8_g16"),
                layer("nvfp4", "nvfp4", kind=FP8_INPUT),
                programs.dense(WGMMA_CONFIG, operands("affine8_g32")),
            )
        ),
    ],
    ids=lambda program: program.name,
)
def test_the_other_decodes_compile_as_cleanly(program):
    assert_clean(program)


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), samples.KINDS, ids=str)
def test_every_format_compiles_as_cleanly(scheme, dtype):
    """This needs no GPU, but the tests that do have filled the cache."""
    one = operands(scheme, dtype=dtype)
    for program in (
        programs.gemm(WGMMA_CONFIG, one),
        programs.dense(WGMMA_CONFIG, one),
        layer(scheme, scheme, dtype=dtype),
        programs.few_token_dense(WGMMA_CONFIG, one),
        programs.few_token_gemm(WGMMA_CONFIG, one),
        programs.few_token_layer(WGMMA_CONFIG, operands(scheme, scheme, dtype=dtype), "silu", True),
    ):
        assert_clean(program)
    if FP8_INPUT.meets(SCHEMES[scheme].format):
        for_fp8, options = FP8_INPUT.fastest_order(SCHEMES[scheme]).name, {"kind": FP8_INPUT, "dtype": dtype}
        for name in scheme, for_fp8:
            assert_clean(programs.gemm(WGMMA_CONFIG, operands(name, **options)))
        assert_clean(layer(for_fp8, for_fp8, **options))


@pytest.mark.parametrize(
    "fields",
    [
        {"b": ctypes.c_int32, "a": ctypes.c_int32, "c": ctypes.c_void_p},
        {"a": ctypes.c_int32, "b": ctypes.c_int16, "c": ctypes.c_void_p},
        {"a": ctypes.c_int32, "b": ctypes.c_int32},
    ],
    ids=["swapped", "narrower", "missing"],
)
def test_a_struct_that_differs_from_the_kernels_does_not_compile(folder, fields):
    def build(struct):
        source = '#include "common/types.cuh"\nstruct Args { int a, b; void* c; };\n' + arguments.assertions(struct)
        return compiler.build(programs.with_headers("args", source), "sm_90a")

    build(arguments.struct("Args", a=ctypes.c_int32, b=ctypes.c_int32, c=ctypes.c_void_p))
    with pytest.raises(compiler.CompileError, match="static assertion failed"):
        build(arguments.struct("Args", **fields))


def test_a_struct_takes_no_other_field():
    with pytest.raises(AttributeError, match="sorted_idz"):
        arguments.GemmArgs(sorted_idz=1)


def test_compile_takes_formats_a_dtype_and_an_activation(folder, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(b"", "", cached=False))
    arguments = "compile --format nvfp4 --format int4_row_zeros --dtype float16 --activation situ"
    assert cli.main(arguments.split()) == 0
    kinds = "gemm", "dense", "layer_situ", "few_token_dense", "few_token_layer_situ"
    names = {f"{kind}_{scheme}_f16" for kind in kinds for scheme in ("nvfp4", "int4_row_zeros")}
    assert set(re.findall(r"(\w+): compiled", capsys.readouterr().out)) == {"routing_128", "select_experts", *names}


def test_compile_for_fp8_activations(folder, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(b"", "", cached=False))
    arguments = ["compile", "--input-format", "fp8", "--activation", "silu"]
    assert cli.main([*arguments, "--format", "int4_g32", "--format", "mxfp4_w4a8"]) == 0
    kinds = "gemm", "dense", "layer_silu", "layer_silu_ungated", "few_token_layer_silu", "few_token_layer_silu_ungated"
    names = {f"{kind}_{scheme}_bf16_fp8" for kind in kinds for scheme in FP8_SCHEMES}
    names |= {"routing_128", "select_experts", "quantize", "routing_184", "quantize_w4a8"}
    assert set(re.findall(r"(\w+): compiled", capsys.readouterr().out)) == names
    for more, message in (
        (["--format", "iq4"], "but --format is iq4"),
        (["--arch", "sm_100"], "only for --arch sm_89, sm_90, sm_120, sm_121, not"),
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
    assert kernel_cache.folder() == tmp_path / "tetrad"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert kernel_cache.folder() == Path.home() / ".cache" / "tetrad"
    monkeypatch.setattr(Path, "home", no_home)
    with pytest.warns(RuntimeWarning, match="no home"):
        assert compiler.build(TOY, "sm_90a").cubin


RANK = """
import hashlib, sys
from tetrad.backends.cuda import compiler, config, programs
print("ready", flush=True)
sys.stdin.readline()
print(hashlib.sha256(compiler.build(programs.routing(config.WGMMA_CONFIG), "sm_90a").cubin).hexdigest())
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
    assert compiler.build(programs.routing(WGMMA_CONFIG), "sm_90a").cached


@pytest.mark.parametrize(("arch", "base"), [("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_89", "sm_89")])
@pytest.mark.parametrize("version", [(12, 8), (12, 9)])
def test_an_older_nvrtc_compiles_for_the_familys_base(tmp_path, monkeypatch, arch, base, version):
    monkeypatch.setenv("TETRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    program = compiler.Program("nothing", 'extern "C" __global__ void nothing() {}')
    assert f"for '{base if version < (12, 9) else arch}'" in compiler.build(program, arch).log
