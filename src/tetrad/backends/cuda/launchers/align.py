"""`align`: one launch of sort_routes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tetrad.backends.cuda import arguments, programs
from tetrad.backends.cuda.device import Gpu
from tetrad.backends.cuda.launchers import steps
from tetrad.backends.cuda.launchers.base import Launcher, address
from tetrad.specs.routing import Indexed, aligned_slots


class AlignSizes(NamedTuple):
    tokens: int
    top_k: int
    ids_dtype: torch.dtype
    experts: int  # also the length of any expert_map
    block_m: int


class AlignLauncher(Launcher[Tensor, Tensor | None, Indexed]):
    def __init__(self, gpu: Gpu, sizes: AlignSizes) -> None:
        routes, experts = sizes.tokens * sizes.top_k, sizes.experts
        self._args = arguments.SortArgs(
            routing=arguments.TopKIds(
                ids_are_int64=sizes.ids_dtype == torch.int64, global_experts=experts, experts=experts, top_k=sizes.top_k
            ),
            routes=routes,
            block_m=sizes.block_m,
            slots=aligned_slots(routes, experts, sizes.block_m),
        )
        program, shape = programs.routing(gpu.config), steps.sort_shape(routes, experts)
        super().__init__(gpu, 0, gpu.device.prepare(program, "sort_routes", shape, self._args))

    def _bind(self, topk_ids: Tensor, expert_map: Tensor | None, out: Indexed, scratch: int) -> None:
        args = self._args
        args.routing.ids, args.routing.expert_map = topk_ids.data_ptr(), address(expert_map)
        args.sorted_ids, args.expert_ids = out.sorted_ids.data_ptr(), out.expert_ids.data_ptr()
        args.live_slots = out.num_tokens_padded.data_ptr()
