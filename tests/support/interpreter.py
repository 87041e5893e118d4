"""Runs the Triton kernels' own source on the CPU, behind the real launchers, with Triton's interpreter.

That interpreter multiplies BF16 as integers, truncates to it, and rounds an FMA twice, so those steps are replaced.
"""

import contextlib
import functools
from unittest import mock

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from tetrad.backends.triton.backend import TritonBackend
from tetrad.backends.triton.config import config_for
from tetrad.backends.triton.device import Gpu

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_cast, _interpreted = Builder.cast_impl, functools.cache(interpreter.InterpretedFunction)


def _floats(handle):
    bf16 = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(numpy.uint32) << 16).view(numpy.float32) if bf16 else handle.data.astype(numpy.float32)


def _rounding_cast(self, source, to):
    if to.scalar == tl.bfloat16:
        return Handle(torch.tensor(_floats(source)).bfloat16().view(torch.uint16).numpy(), to.scalar)
    return _cast(self, Handle(_floats(source), tl.float32) if source.dtype.scalar == tl.bfloat16 else source, to)


def _dot(_, a, b, sums, *__):
    return Handle((_floats(a).astype(float) @ _floats(b) + sums.data).astype(numpy.float32), tl.float32)


def _fma(_, a, b, c):
    return Handle((a.data.astype(float) * b.data + c.data).astype(numpy.float32), tl.float32)


def _binary(self, *operands, binary=Builder.binary_op):
    result = binary(self, *operands)  # a comparison would keep its operands' type, which Triton 3.9 refuses in a mask
    return Handle(result.data, tl.int1) if result.data.dtype == bool else result


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6's fails from NumPy 2.4


def _call(function, *arguments, **options):
    return _interpreted(function.fn).rewrite()(*arguments, **options)


def load(program):
    def argument(name, value):
        if value is None:  # a null pointer, which the kernel must not follow
            dtype = {"*u8": torch.uint8, "*i32": torch.int32, "*fp32": torch.float32}[program.types[name].rstrip("!")]
            return torch.empty(0, dtype=dtype)
        return value.detach() if torch.is_tensor(value) else value

    def launch(programs, /, **arguments):
        assert programs > 0 and sorted([*arguments, *program.constants]) == sorted(program.parameters)
        with contextlib.ExitStack() as stack, numpy.errstate(all="ignore"):
            steps = {"cast_impl": _rounding_cast, "create_dot": _dot, "create_fma": _fma, "binary_op": _binary}
            stack.enter_context(mock.patch.multiple(Builder, **steps))
            stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
            stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
            stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # for Triton's own functions
            given = {name: argument(name, value) for name, value in arguments.items()}
            _interpreted(program.function.fn)[programs,](**given, **program.constants)

    launch.digest = program.name
    return launch


def backend(chip):
    return TritonBackend(Gpu(load, config_for(chip, chip)._replace(native_formats=())))
