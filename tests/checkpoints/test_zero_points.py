"""GPTQ's two ways to store a zero point, under every label that a writer gives them."""

import json
from dataclasses import replace

import pytest
import torch

import tetrad

from support import writers
from support.loading import FOR_GGUF as SYMMETRIC
from support.loading import WITH_ZEROS, assert_loads
from support.writers import gptq_v1, gptq_v2

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
AUTOROUND, OLD_AUTOROUND = {"quant_method": "auto-round"}, {"quant_method": "intel/auto-round"}
LABELS = [
    ({}, gptq_v1),
    *(({key: "gptq"}, gptq_v1) for key in ("format", "checkpoint_format")),
    *(({key: label}, gptq_v2) for key in ("format", "checkpoint_format") for label in ("gptq_v2", "GPTQ_V2", "gptq_p")),
    (AUTOROUND, gptq_v1),
    *((AUTOROUND | {"backend": kernel}, gptq_v1) for kernel in ("auto", "marlin", "triton", "gptqmodel:exllamav2")),
    *(
        (AUTOROUND | {"packing_format": label, "backend": "auto"}, gptq_v1)
        for label in ("auto", "auto_gptq", "auto_round:gptq", "auto_round:auto_gptq")
    ),
    *((AUTOROUND | {"packing_format": label}, gptq_v2) for label in ("auto_round", "auto_round:gptqmodel")),
    (AUTOROUND | {"packing_format": "auto_round:gptqmodel", "autoround_version": "0.5.1"}, gptq_v1),
    (AUTOROUND | {"packing_format": "auto_round:gptqmodel", "autoround_version": "0.6.0"}, gptq_v2),
    *((OLD_AUTOROUND | {"backend": label}, gptq_v1) for label in ("auto_round:gptq:exllamav2", "auto_gptq:exllamav2")),
    *((OLD_AUTOROUND | {"backend": label}, gptq_v2) for label in ("auto_round:exllamav2", "auto_round:triton")),
]


def save(folder, weights, writer, **settings):
    config, tensors = writers.checkpoint(weights, writer)
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 32} | settings
    return writers.save(folder, config, tensors)


def all_at(zero):
    return [replace(w, zeros=torch.full_like(w.zeros, zero)) for w in WITH_ZEROS]


@pytest.mark.parametrize(("label", "writer"), LABELS)
@pytest.mark.parametrize("file", ["config.json", "quantize_config.json", "quantization_config.json"])
def test_the_label_settles_asymmetric_files(tmp_path, label, writer, file):
    method = {key: value for key, value in label.items() if key == "quant_method" or file == "config.json"}
    (tmp_path / file).write_text(json.dumps(label))
    assert_loads(save(tmp_path, WITH_ZEROS, writer, sym=False, **method), WITH_ZEROS)


@pytest.mark.parametrize("label", [label for label, _ in LABELS], ids=str)
@pytest.mark.parametrize("writer", [gptq_v1, gptq_v2])
def test_a_symmetric_zero_point_is_8_under_any_label(tmp_path, label, writer):
    assert_loads(save(tmp_path, SYMMETRIC, writer, sym=True, **label), SYMMETRIC)


@pytest.mark.parametrize(("zero", "writer", "label"), [(9, gptq_v1, "gptq"), (7, gptq_v2, "gptq_v2")])
def test_an_asymmetric_file_may_store_7_or_8_throughout(tmp_path, zero, writer, label):
    assert_loads(save(tmp_path, all_at(zero), writer, sym=False, checkpoint_format=label), all_at(zero))


def test_zero_points_that_contradict_sym(tmp_path):
    with pytest.raises(ValueError, match="qzeros holds 6 as every zero point, but sym=true"):
        tetrad.load_experts(save(tmp_path, all_at(7), gptq_v1, sym=True), 1)
    with pytest.warns(RuntimeWarning, match="says sym=true, but its qzeros differ"):
        assert_loads(save(tmp_path, WITH_ZEROS, gptq_v1, sym=True), WITH_ZEROS)
    assert_loads(save(tmp_path, WITH_ZEROS, gptq_v1, sym=True, dynamic={"+:.*experts.*": {"sym": False}}), WITH_ZEROS)


@pytest.mark.parametrize("label", [{"checkpoint_format": "gptq_v3"}, AUTOROUND | {"packing_format": "auto_round:v3"}])
def test_an_unknown_label(tmp_path, label):
    with pytest.raises(ValueError, match=r"qzeros .* unknown \w+_format '.*v3' in config\.json"):
        tetrad.load_experts(save(tmp_path, WITH_ZEROS, gptq_v1, sym=False, **label), 1)
    with pytest.warns(RuntimeWarning, match="does not know .*v3"):
        assert_loads(save(tmp_path, SYMMETRIC, gptq_v1, sym=True, **label), SYMMETRIC)


def test_labels_that_disagree(tmp_path):
    with pytest.raises(ValueError, match=r"checkpoint_format 'gptq' in config\.json and format 'gptq_v2' in config"):
        tetrad.load_experts(save(tmp_path, WITH_ZEROS, gptq_v2, checkpoint_format="gptq", format="gptq_v2"), 1)
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with pytest.raises(ValueError, match=r"'gptq_v2' in quantize_config\.json differ"):
        tetrad.load_experts(save(tmp_path, WITH_ZEROS, gptq_v2, checkpoint_format="gptq"), 1)


@pytest.mark.parametrize("label", [{"is_marlin_format": True}, {"format": "bitblas"}, {"spinquant_config": {"r1": 1}}])
def test_labels_of_other_layouts(tmp_path, label):
    with pytest.raises(ValueError, match=next(iter(label))):
        tetrad.load_experts(save(tmp_path, SYMMETRIC, gptq_v1, **label), 1)


def test_autorounds_packer_for_quantized_activations(tmp_path):
    def writer(factor):
        own = {"act_scales": torch.ones(1), "w_bf16_to_fp8_scale": torch.tensor([factor])}
        config, tensors = writers.checkpoint(WITH_ZEROS, gptq_v1)
        tensors |= {name.replace("qzeros", key): own[key] for name in tensors if "qzeros" in name for key in own}
        config["quantization_config"] |= AUTOROUND | {"packing_format": "auto_round", "sym": False}
        return writers.save(tmp_path, config, tensors)

    assert_loads(writer(1.0), WITH_ZEROS)
    with pytest.raises(ValueError, match="w_bf16_to_fp8_scale"):
        tetrad.load_experts(writer(0.5), 1)
