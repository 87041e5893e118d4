"""Empty modules for the compiled parts of SGLang that are not installed, in every process that its engine starts."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from unittest import mock

STUBBED = [name for name in ("sgl_kernel", "torchvision") if not importlib.util.find_spec(name)]
if "torchvision" in STUBBED:
    STUBBED.append("sglang.srt.multimodal.exact_gpu_image_preprocess")


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        # transformers would take a stub for the real thing.
        caller = sys._getframe(1)
        while caller.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            caller = caller.f_back
        if caller.f_globals["__name__"].startswith("transformers"):
            return None
        if any(name == stub or name.startswith(f"{stub}.") for stub in STUBBED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=name, side_effect=NotImplementedError(f"{module.__name__}.{name} is a stub"))

        module.__getattr__ = anything


sys.meta_path.insert(0, Stubs())
