"""`tetrad bench --against marlin`, in a process where nothing else has started SGLang."""

from sglang.srt import plugins

from tetrad.specs.chips import default_device

from support import rivals


def check(scheme):
    if on_cpu := default_device().type == "cpu":
        plugins.load_plugins()
    assert rivals.check_rows("marlin", scheme).startswith("Tetrad") == on_cpu
