"""A router's choice: one launch of select_experts."""

from typing import NamedTuple

import torch

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.device import Gpu, LaunchShape
from tetrad.backends.cuda.launchers.base import Launcher, address
from tetrad.specs.selection import LOGIT_TYPES, Chosen, Selection, SelectionTensors
from tetrad.specs.sizes import round_up

_MAX_THREADS = 1024
_SHARED_BYTES_PER_EXPERT = 8  # its logit and its key


class LogitSizes(NamedTuple):
    tokens: int
    experts: int
    dtype: torch.dtype


class SelectionLauncher(Launcher[SelectionTensors, None, Chosen]):
    def __init__(self, gpu: Gpu, selection: Selection, sizes: LogitSizes) -> None:
        self._args = arguments.SelectArgs(
            logit_type=LOGIT_TYPES.index(sizes.dtype),
            score=selection.score_number,
            experts=sizes.experts,
            top_k=selection.top_k,
            groups=selection.groups,
            kept_groups=selection.kept_groups,
            renormalize=selection.renormalize,
            scale=selection.scale,
        )
        shape = LaunchShape(
            sizes.tokens, min(round_up(sizes.experts, 32), _MAX_THREADS), sizes.experts * _SHARED_BYTES_PER_EXPERT
        )
        program = programs.selection(gpu.config)
        super().__init__(gpu, 0, gpu.device.prepare(program, program.name, shape, self._args))

    def _bind(self, tensors: SelectionTensors, routing: None, out: Chosen, scratch: int) -> None:
        args = self._args
        args.logits, args.bias = tensors.logits.data_ptr(), address(tensors.bias)
        args.selection_bias, args.expert_scale = address(tensors.selection_bias), address(tensors.expert_scale)
        args.ids, args.weights = out.ids.data_ptr(), out.weights.data_ptr()
