"""x for a layer with shuffled groups: a row for each route, in the order of columns that its expert wants."""

import torch
from torch import Tensor

from tetrad.specs.routing import LayerRouting, Masked

_VALUES_AT_A_TIME = 1 << 24  # which bounds the indices


def gathered_rows(x: Tensor, input_columns: Tensor, routing: LayerRouting) -> Tensor:
    x = x.detach()
    if isinstance(routing, Masked):
        return x.gather(2, input_columns[:, None].expand(-1, x.shape[1], -1))
    ids, expert_map = routing.ids, routing.expert_map
    if expert_map is not None:
        ids = expert_map[ids.clamp(0, len(expert_map) - 1)]
    experts = ids.clamp(0, len(input_columns) - 1)  # a skipped route's row is never read, so any expert will do for it
    rows = x.new_empty(*ids.shape, input_columns.shape[1])
    tokens = max(_VALUES_AT_A_TIME // rows[0].numel(), 1)
    for source, chosen, target in zip(x.split(tokens), experts.split(tokens), rows.split(tokens), strict=True):
        torch.gather(source[:, None].expand(-1, ids.shape[1], -1), 2, input_columns[chosen], out=target)
    return rows
