"""`tetrad bench --against vllm`, in a process where nothing else has started vLLM."""

from unittest import mock

from vllm.plugins import load_general_plugins

from tetrad.specs.chips import default_device

from support import rivals


def check(scheme, adapters):
    if on_cpu := default_device().type == "cpu":
        load_general_plugins()
    with mock.patch("vllm.lora.layers.fused_moe._get_lora_device", return_value=default_device()):
        assert rivals.check_rows("vllm", scheme, adapters).startswith("Tetrad") == on_cpu
