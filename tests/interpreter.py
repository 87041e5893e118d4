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

from tetrad.backends.triton import programs
from tetrad.backends.triton.launchers import Triton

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


class Interpreter:
    def load(self, program):
        def launch(count, *arguments):
            assert count > 0
            with contextlib.ExitStack() as stack, numpy.errstate(all="ignore"):
                steps = {"cast_impl": _rounding_cast, "create_dot": _dot, "create_fma": _fma, "binary_op": _binary}
                stack.enter_context(mock.patch.multiple(Builder, **steps))
                stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
                stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
                stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # for Triton's own functions
                tensors = (each.detach() if torch.is_tensor(each) else each for each in arguments)
                _interpreted(program.function.fn)[count,](*tensors, **program.constants)

        return launch


def backend(like):
    return Triton(Interpreter(), programs.design(like, like)._replace(native=()))
