"""`tetrad bench --against marlin`, in a process where nothing else has started SGLang."""

from unittest import mock

from sglang.srt import plugins
from sglang.srt.layers.moe.topk import TopK

from tetrad.specs.chips import default_device

from support import rivals


def check(scheme):
    if on_cpu := default_device().type == "cpu":
        plugins.load_plugins()
    with mock.patch.object(TopK, "forward_native", autospec=True, side_effect=TopK.forward_native) as top_k:
        assert rivals.check_rows("marlin", scheme).startswith("Tetrad") == on_cpu
    assert top_k.call_args.args[0].topk_config.output_format is not None  # or SGLang's CUDA top-k would refuse to run
