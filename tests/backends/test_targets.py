"""Every chip's kernels compile without a GPU, fit that chip, and use its FP4 instruction.

By default each chip compiles its most demanding kernels. --slow adds the others of those formats, and --thorough all
that `tetrad compile` would.
"""

import itertools
import re
import subprocess

import pytest
import torch

from tetrad import cli
from tetrad.backends.cuda import compiler
from tetrad.backends.cuda import programs as cuda_programs
from tetrad.backends.cuda.config import mma_config
from tetrad.formats.catalog import ALL_SCHEMES
from tetrad.formats.inputs import FP8_INPUT, UNQUANTIZED
from tetrad.specs.chips import CHIPS

from support import samples

triton = pytest.importorskip("triton")
triton_programs = pytest.importorskip("tetrad.backends.triton.programs")
triton_compiler = pytest.importorskip("tetrad.backends.triton.compiler")
triton_config = pytest.importorskip("tetrad.backends.triton.config")

DEPTHS = pytest.mark.parametrize(
    "depth",
    ["hardest", pytest.param("usual", marks=pytest.mark.slow), pytest.param("all", marks=pytest.mark.exhaustive)],
)
MMA_CHIPS = [arch for arch in CHIPS if arch.startswith("sm_") and arch != "sm_90"]
FORMATS = "int4_g32", "mxfp4", "nvfp4"
INSTRUCTIONS = {
    ("gfx950", "mxfp4"): r"v_mfma_scale_f32_16x16x128",
    **{
        (arch, format): rf"{instruction}\S*kind::{kind}\.block_scale"
        for arch, instruction in dict(
            sm_100=r"tcgen05\.mma", sm_103=r"tcgen05\.mma", sm_120=r"mma\.sync", sm_121=r"mma\.sync"
        ).items()
        for format, kind in (("nvfp4", "mxf4nvf4"), ("mxfp4", "mxf4(nvf4)?"))
    },
}


@DEPTHS
@pytest.mark.parametrize("arch", MMA_CHIPS)
def test_the_mma_kernels(arch, depth):
    """Their source asserts that they fit the shared memory. The chips take turns at the formats."""
    config = mma_config(arch)
    for scheme, dtype in samples.KINDS if depth == "all" else [(FORMATS[MMA_CHIPS.index(arch) % 3], torch.bfloat16)]:
        every = cuda_programs.everything(config, [ALL_SCHEMES[scheme]], dtype, "situ")
        hardest = [program for program in every if not program.name.startswith(("gemm", "dense", "few_token_dense"))]
        for program in hardest if depth == "hardest" else every:
            log = compiler.build(program, config.compiler_arch(arch)).log
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"} and f"'{arch}'" in log, log
            assert set(re.findall(r"entry function '(\w{7})", log)) == {"tetrad_"}, log
            assert "warning" not in log and max(map(int, re.findall(r"Used (\d+) registers", log))) <= 168, log


@pytest.mark.parametrize("scheme", ["int4_g32_w4a8", *(pytest.param(each, marks=pytest.mark.slow) for each in FORMATS)])
@pytest.mark.parametrize("arch", ["sm_89", "sm_120", "sm_121"])
def test_fp8_uses_the_native_instruction(arch, scheme, tmp_path):
    assert [name for name, chip in CHIPS.items() if chip.fp8_in_mma_sync] == ["sm_89", "sm_120", "sm_121"]
    operands = cuda_programs.Operands((ALL_SCHEMES[scheme],) * 2, FP8_INPUT, torch.bfloat16)
    for program in cuda_programs.layer, cuda_programs.few_token_layer:
        binary = compiler.build(program(mma_config(arch), operands, "silu", True), arch)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.log)) == {"0"}, binary.log
        (tmp_path / "kernel.cubin").write_bytes(binary.cubin)
        assembly = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", tmp_path / "kernel.cubin"])
        assert set(re.findall(rb"\b[A-Z]MMA", assembly)) == {b"QMMA"}


@pytest.mark.parametrize("arch", ["sm_86", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_the_largest_stages_fit(arch):
    config = mma_config(arch)
    schemes = ALL_SCHEMES["iq4"], ALL_SCHEMES["affine8_g16"]
    for program in cuda_programs.mixed_layers(config, schemes, torch.bfloat16, "situ"):
        log = compiler.build(program, arch).log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"} and "warning" not in log, log


def clean_assembly(program, arch, folder):
    kernel = triton_compiler.build(program, triton_compiler.gpu_target(arch)).kernel
    assert kernel.metadata.name.startswith("tetrad_")
    assert kernel.metadata.shared <= CHIPS[arch].shared_kib * 1024, program.name
    if arch.startswith("gfx"):
        assert set(re.findall(r"\.[sv]gpr_spill_count: +(\d+)", kernel.asm["amdgcn"])) == {"0"}, program.name
        return kernel.asm["amdgcn"]
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"])
    assert b" STACK:0 " in usage, (program.name, usage)
    return kernel.asm["ptx"]


def programs_of(arch, scheme, depth):
    """The narrowest GEMM is the first to lose the instruction, and the widest the first to spill."""
    every = triton_programs.everything(triton_config.config_for(arch, arch), [ALL_SCHEMES[scheme]], torch.bfloat16)
    quantizers = [program for program in every if program.name.startswith("quantize")]
    gated = [program for program in every if "_gated" in program.name]
    return {"hardest": [*quantizers[:1], gated[0], gated[-1]], "usual": quantizers + gated, "all": every}[depth]


@DEPTHS
@pytest.mark.parametrize(("arch", "format"), INSTRUCTIONS)
def test_fp4_uses_the_native_instruction(arch, format, depth, tmp_path):
    assert set(INSTRUCTIONS) == {(arch, format) for arch, chip in CHIPS.items() for format in chip.fp4_formats}
    if arch == "sm_121" and triton_config.triton_version() < (3, 8):
        pytest.skip("needs Triton 3.8")
    programs = programs_of(arch, f"{format}_w4a4", depth)
    if arch in ("sm_103", "sm_121") and depth == "hardest":  # the same programs as sm_100's and sm_120's
        programs = [programs[1 if format == "mxfp4" else -1]]
    for program in programs:
        assembly = clean_assembly(program, arch, tmp_path)
        assert not program.name.startswith("gemm") or re.search(INSTRUCTIONS[arch, format], assembly), program.name


@DEPTHS
@pytest.mark.parametrize(
    ("arch", "scheme"),
    [
        *itertools.product(["gfx942", "gfx950"], [*FORMATS, "nvfp4_w4a4"]),
        *(("gfx942", scheme) for scheme in ("mxfp4_w4a4", "affine4", "iq4", "affine8_g16")),
    ],
)
def test_the_decode_by_hand_on_amd(arch, scheme, depth, tmp_path):
    """With FP4 on both sides, the narrowest GEMM may be the first to spill."""
    programs = programs_of(arch, scheme, depth)
    for program in programs[-1:] if depth == "hardest" and "w4a4" not in scheme else programs:
        assert "v_mfma" in clean_assembly(program, arch, tmp_path) or not program.name.startswith("gemm")


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm_100"])
def test_the_small_triton_kernels(arch, tmp_path):
    every = triton_programs.everything(triton_config.config_for(arch, arch), [], torch.bfloat16)
    assert len([clean_assembly(program, arch, tmp_path) for program in every]) == 13


@pytest.mark.parametrize(
    "arch", ["sm_90", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_86", "gfx942"))]
)
def test_the_kernels_for_gradients_and_adapters(arch, tmp_path):
    config, scheme, dtype = triton_config.config_for(arch, arch), ALL_SCHEMES["int4_g32"], torch.bfloat16
    programs = pytest.importorskip("tetrad.backends.triton.unfused_programs")
    for program in (
        programs.transposed_gemm(config, scheme, dtype, config.widths(scheme, UNQUANTIZED)[-1], 8),
        *(programs.add_low_rank(dtype, rank, step, 8) for rank, step in ((16, 2), (512, 1))),
        programs.outer_products(dtype, 16, 8),
        programs.activate(dtype, gated=True),
        *(programs.activate_with_terms(dtype, True, rank, vector) for rank, vector in ((16, 8), (512, 8), (13, 1))),
        *(programs.combine_with_term(dtype, rank, vector) for rank, vector in ((16, 8), (512, 8), (13, 1))),
    ):
        clean_assembly(program, arch, tmp_path)


@pytest.mark.parametrize(("arch", "spelling"), [(arch, arch) for arch in CHIPS] + [("sm_120", "12.0")])
def test_compile_covers_the_chips_own_paths(arch, spelling, monkeypatch, capsys):
    built = set()

    def build(program, target):
        built.add((program.name, target))
        return compiler.Binary(b"", "", cached=True)

    monkeypatch.setattr(compiler, "build", build), monkeypatch.setattr(triton_compiler, "build", build)
    assert cli.main(["compile", "--arch", spelling]) == 0 and f"programs for {arch}" in capsys.readouterr().out
    own = triton_compiler.gpu_target(arch)
    wanted = {(f"gemm_{format}_w4a4_bf16_gated_16", own) for format in CHIPS[arch].fp4_formats}
    layer = "layer_silu_int4_g32_bf16", arch.replace("sm_90", "sm_90a")
    assert wanted | {("gemm_int4_g32_bf16_gated_16", own) if arch.startswith("gfx") else layer} <= built


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_compile_takes_a_mixed_layers_name(arch, monkeypatch, capsys):
    built = set()

    def build(program, target):
        built.add(program.name)
        return compiler.Binary(b"", "", cached=True)

    monkeypatch.setattr(compiler, "build", build), monkeypatch.setattr(triton_compiler, "build", build)
    assert cli.main(["compile", "--arch", arch, "--format", "affine4+int8_g16", "--activation", "silu"]) == 0
    on_cuda = {"routing_128", *(f"{kind}layer_silu_affine4_then_int8_g16_bf16" for kind in ("", "few_token_"))}
    assert (on_cuda if arch == "sm_90" else {"gemm_affine4_bf16_gated_16", "gemm_int8_g16_bf16_plain_16"}) <= built
    with pytest.raises(SystemExit):
        cli.main(["compile", "--format", "affine4+int9"])
    assert "invalid choice: 'affine4+int9'" in capsys.readouterr().err


def test_compile_fills_tritons_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TETRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_programs, "everything", lambda *_: [triton_programs.combine(torch.bfloat16)])
    for word in "compiled in", "cached":
        assert cli.main(["compile", "--arch", "gfx950"]) == 0 and f"combine_bf16: {word}" in capsys.readouterr().out
    assert list(tmp_path.glob("triton/*/tetrad_combine.hsaco"))
