"""A router's choice: one launch of select_experts."""

import ctypes
from typing import NamedTuple

import torch

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.device import Gpu, LaunchShape
from tetrad.backends.cuda.launchers.base import Launcher, address
from tetrad.specs.selection import LOGIT_TYPES, Chosen, Logits, Selection, SelectionTensors
from tetrad.specs.sizes import round_up

_MAX_THREADS = 1024
_SHARED_BYTES_PER_EXPERT = 16  # its logit, its key and its place as a candidate
_WARPS_FOR_FEW_TOKENS = 16


class LogitSizes(NamedTuple):
    tokens: int
    experts: int
    dtype: torch.dtype

    @property
    def shared_bytes(self) -> int:
        return self.experts * _SHARED_BYTES_PER_EXPERT


class SelectionLauncher(Launcher[SelectionTensors, None, Chosen]):
    def __init__(self, gpu: Gpu, selection: Selection, sizes: LogitSizes) -> None:
        self._args = select_args(selection, sizes)
        threads = min(round_up(sizes.experts, 32), _MAX_THREADS)
        if sizes.tokens <= gpu.sms:  # a warp ranks one candidate at a time
            threads = max(threads, 32 * _WARPS_FOR_FEW_TOKENS)
        shape, program = LaunchShape(sizes.tokens, threads, sizes.shared_bytes), programs.selection(gpu.config)
        super().__init__(gpu, 0, gpu.device.prepare(program, program.name, shape, self._args))

    def _bind(self, tensors: SelectionTensors, routing: None, out: Chosen, scratch: int) -> None:
        bind_selection(self._args, tensors, ids=out.ids.data_ptr(), weights=out.weights.data_ptr())


def select_args(selection: Selection, sizes: LogitSizes) -> ctypes.Structure:
    return arguments.SelectArgs(
        logit_type=LOGIT_TYPES.index(sizes.dtype),
        score=selection.score_number,
        experts=sizes.experts,
        top_k=selection.top_k,
        groups=selection.groups,
        kept_groups=selection.kept_groups,
        renormalize=selection.renormalize,
        scale=selection.scale,
    )


def bind_selection(args: ctypes.Structure, tensors: SelectionTensors | Logits, *, ids: int, weights: int) -> None:
    args.logits, args.bias = tensors.logits.data_ptr(), address(tensors.bias)
    args.selection_bias, args.expert_scale = address(tensors.selection_bias), address(tensors.expert_scale)
    args.ids, args.weights = ids, weights
