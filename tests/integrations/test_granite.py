"""A pretrained layer, on the hidden states and routing that real text gives it.

Set TETRAD_GRANITE to a file name. If the file is missing, it is made from the model (a 2.7 GB download, which needs
transformers). It can then be copied to a GPU machine that has no network.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tetrad
from tetrad import cli

from support import oracle

pytestmark = pytest.mark.skipif("TETRAD_GRANITE" not in os.environ, reason="TETRAD_GRANITE is not set")

MODEL, LAYER, NAMES = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, ("gate", "up", "down")

# The opening of Herman Melville's Moby-Dick (1851).
TEXT = (
    "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse, and "
    "nothing particular to interest me on shore, I thought I would sail about a little and see the watery part of the "
    "world. It is a way I have of driving off the spleen and regulating the circulation."
)


def record():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=LAYER + 1)
    experts, tensors = model.model.layers[LAYER].block_sparse_moe.experts, {}
    experts.register_forward_hook(
        lambda _, inputs, y: tensors.update(zip(("x", "ids", "weights", "unquantized"), (*inputs, y), strict=True))
    )
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    for name, weight in zip(NAMES, (*experts.gate_up_proj.chunk(2, 1), experts.down_proj), strict=True):
        w = tetrad.quantize(weight, "int4")
        tensors |= {f"{name}.codes": w.codes, f"{name}.scales": w.scales}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def recorded(device):
    path = Path(os.environ["TETRAD_GRANITE"])
    if not path.exists():
        save_file(record(), path)
    return load_file(path, device=str(device))


def test_a_pretrained_layer(real_device):
    saved = recorded(real_device)
    weights = [tetrad.QuantizedWeight(saved[f"{name}.codes"], saved[f"{name}.scales"], "int4") for name in NAMES]
    x, ids, router_weights = saved["x"], saved["ids"], saved["weights"]
    y = tetrad.Experts(*weights)(x, ids, router_weights)
    oracle.assert_rows(y, oracle.layer(x, weights, ids, router_weights), oracle.LAYER_TOLERANCE)
    # Four bits cost each matrix about 10%. Mixing up gate and up, or the experts, would cost about 100%.
    oracle.assert_rows(y, saved["unquantized"], 0.3)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_quantizing_it_straight_from_the_hub(format):
    saved = recorded("cpu")
    experts = tetrad.load_experts(MODEL, LAYER, device="cpu", quantize=format)
    oracle.assert_rows(experts(saved["x"], saved["ids"], saved["weights"]), saved["unquantized"], 0.3)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_what_fp8_activations_cost(format):
    saved = recorded("cpu")
    y, exact = (
        tetrad.load_experts(MODEL, LAYER, device="cpu", quantize=format, input_format=each)(
            saved["x"], saved["ids"], saved["weights"]
        ).double()
        for each in ("fp8", None)
    )
    print(f"{format}: {(error := (y - exact).norm() / exact.norm()):.4f}")
    assert 0.01 < error < 0.072


@pytest.mark.gpu
def test_the_fp8_kernel_matches_the_pytorch_backend(use_backend):
    def run(device):
        saved = recorded(device)
        weights = [tetrad.QuantizedWeight(saved[f"{name}.codes"], saved[f"{name}.scales"], "int4") for name in NAMES]
        return tetrad.Experts(*weights, input_format="fp8")(saved["x"], saved["ids"], saved["weights"]).cpu().double()

    expected, y = run("cpu"), run(use_backend("wgmma"))
    print(f"{(error := (y - expected).norm() / expected.norm()):.4f}")
    assert error < 0.02


def readme_example():
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), flags=re.DOTALL)
    return next(block for block in blocks if MODEL in block)


@pytest.mark.slow
@pytest.mark.usefixtures("unpoisoned")
def test_the_readme_example_answers(capsys):
    exec(readme_example(), {})
    assert "The capital of France is Paris" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("unpoisoned")
def test_the_commands_result_answers_too(tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    assert cli.main(["quantize", MODEL, str(tmp_path)]) == 0
    errors = [float(each) for each in re.findall(r"([\d.]+)%", capsys.readouterr().out)]
    assert len(errors) == 24 and max(errors) < 8.7  # without the search, the least is 9.6
    exec(readme_example().replace(f'"{MODEL}"', repr(str(tmp_path))).replace(', quantize="int4"', ""), {})
    assert "The capital of France is Paris" in capsys.readouterr().out
