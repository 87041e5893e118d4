"""What has been released keeps working. Entries are only ever added here.

A signature may gain parameters that have defaults, after the positional ones that it had.
"""

import inspect
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import tetrad
import tetrad_command
import tetrad_vllm
from tetrad import cli

from support import samples

GEMM_OPTIONS = "out=None, batch_invariant=False, input_format=None"
BIASES = "gate_bias=None, up_bias=None, down_bias=None"
SIGNATURES = {
    "quantize": "weight, format, group_size=None",
    "pack": "w, *, out=None, input_format=None",
    "align": "topk_ids, num_experts, block_m, expert_map=None",
    "indexed": f"x, p, sorted_ids, expert_ids, num_tokens_padded, *, top_k, block_m, {GEMM_OPTIONS}, x_scale=None",
    "grouped_contiguous": f"x, p, m_indices, *, {GEMM_OPTIONS}, x_scale=None",
    "grouped_masked": f"x, p, counts, *, expected_m=None, {GEMM_OPTIONS}, x_scale=None",
    "linear": f"x, p, bias=None, *, {GEMM_OPTIONS}",
    "load_experts": "source, layer, *, device=None, dtype=None, ep=(0, 1), tp=(0, 1), quantize=None, group_size=None, "
    "**options",
    "from_pretrained": "source, *, device=None, dtype=None, quantize=None, group_size=None, input_format=None, "
    "batch_invariant=False, **options",
    "QuantizedWeight": "codes, scales, format, zeros=None, global_scale=None, input_scale=None",
    "QuantizedWeight.to": "self, device",
    "QuantizedWeight.dequantize": "self, dtype=torch.bfloat16",
    "PackedWeight": "data, n, k, has_bias=False, dense=False, scheme=..., fp16_fault=None",
    "PackedWeight.to": "self, device",
    "PackedWeight.unpack": "self",
    "Experts": "gate, up, down, *, activation='silu', input_format=None, batch_invariant=False, limit=None, "
    f"alpha=None, beta=None, {BIASES}, expert_map=None, device=None, dtype=None, input_columns=None",
    "Experts.forward": "self, x, topk_ids, topk_weights, expert_map=None, out=None, *, x_scale=None",
    "Experts.masked": "self, x, counts, out=None, *, x_scale=None",
    "Experts.reload": f"self, gate, up, down, *, {BIASES}",
}
INT4 = [
    f"int4_{group}{zeros}{fp16}"
    for group in ("g32", "g64", "g128", "row")
    for zeros in ("", "_zeros")
    for fp16 in ("", "_fp16")
]
FORMAT_NAMES = [*INT4, "mxfp4", "nvfp4", "mxfp4_w4a4", "nvfp4_w4a4", "mxfp4_w4a8"]
FORMAT_NAMES += [f"int4_{group}{fp16}_w4a8" for group in ("g32", "g64", "g128") for fp16 in ("", "_fp16")]
SUITES = "gemm layer other formats dense backends fp8 costs quantizing all"
CHIPS = "sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120 sm_121 gfx942 gfx950"
COMMANDS = [
    "info",
    "bench folder --layer 1 --ep 2 --tp 2 --backend mma --only text --against humming --burst --json rows.json",
    *(f"bench --quantize {name}" for name in ("int4", "mxfp4", "nvfp4")),
    *(f"bench --input-format {name}" for name in ("fp8", "mxfp4", "nvfp4")),
    "bench " + " ".join(f"--suite {name}" for name in SUITES.split()),
    "compile " + " ".join(f"--format {name}" for name in FORMAT_NAMES),
    *(f"compile --activation {name}" for name in ("silu", "gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu", "situ")),
    *(f"compile --arch sm_90 --dtype {name} --input-format fp8" for name in ("bfloat16", "float16")),
]


def test_the_exported_names():
    assert {name.partition(".")[0] for name in SIGNATURES} <= set(tetrad.__all__)
    assert isinstance(tetrad.__version__, str) and callable(tetrad_vllm.register)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(eval(f"tetrad.{name}")).parameters
    for position, old in enumerate(released.values()):
        assert now[old.name].kind == old.kind and old.default in (..., now[old.name].default), old
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == old.name
    assert all(new.default is not new.empty for new in now.values() if new.name not in released)


def test_the_members_of_each_class():
    weights, cpu = samples.layer_weights(4, 64, 32, scheme="nvfp4"), torch.device("cpu")
    w, p, experts = weights[1], tetrad.pack(weights[1]), tetrad.Experts(*weights, input_format="nvfp4")
    assert (w.format, w.shape, w.group_size, w.device, w.zeros, w.input_scale) == (
        "nvfp4",
        (4, 32, 64),
        16,
        cpu,
        None,
        None,
    )
    assert (p.format, p.shape, p.num_experts, p.n, p.k, p.device) == ("nvfp4", (4, 32, 64), 4, 32, 64, cpu)
    assert (p.has_bias, p.dense, p.fp16_fault, p.nbytes) == (False, False, None, p.data.nbytes)
    again = tetrad.PackedWeight(p.data, p.n, p.k, p.has_bias, p.dense, p.scheme, p.fp16_fault)
    assert torch.equal(again.unpack().dequantize(), w.dequantize()) and p.scheme.name == "nvfp4"
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size, experts.device) == (4, 64, 32, cpu)
    assert (experts.format, experts.input_format) == ("nvfp4", "nvfp4")
    assert (
        experts.expert_map is None and experts.input_columns is None and len(experts.gate_up) == len(experts.down) == 4
    )
    assert experts.extra_repr() == "experts=4, hidden=64, intermediate=32, format=nvfp4_w4a4, activation=silu"


@pytest.mark.parametrize("name", ["swiglu", "swish", "swigluoai", "gelu_pytorch_tanh"])
def test_other_names_of_activations(name):
    assert name not in tetrad.Experts(*samples.layer_weights(1, 32, 32), activation=name).extra_repr().split("=")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:40])
def test_commands_and_flags(command, monkeypatch):
    ran = []
    monkeypatch.setattr(getattr(cli, command.split()[0]), "run", ran.append)
    assert cli.main(command.split()) == 0 and len(ran) == 1


def test_chips_to_compile_for():
    assert [cli.compile._architecture(arch) for arch in CHIPS.split()] == CHIPS.split()


def test_entry_points():
    try:
        declared = {
            (each.group, each.name): each.load() for each in metadata.distribution("tetrad-kernels").entry_points
        }
    except metadata.PackageNotFoundError:
        pytest.skip("Tetrad is not installed")
    assert declared["console_scripts", "tetrad"] is tetrad_command.main
    assert declared["vllm.general_plugins", "tetrad"] is tetrad_vllm.register


def test_the_module_as_a_command_and_its_environment(tmp_path):
    """test_choice.py has the values of TETRAD_BACKEND, and test_vllm.py those of TETRAD_VLLM."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TETRAD_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-m", "tetrad", "info"], env=environment, text=True)
    assert f"tetrad {tetrad.__version__}" in printed and f"Kernel cache: {tmp_path}" in printed
