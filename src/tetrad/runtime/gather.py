"""x for a layer with shuffled groups: a row for each route, in the order of columns that its expert wants."""

import torch
from torch import Tensor

from tetrad.specs.routing import LayerRouting, Masked

_VALUES_AT_A_TIME = 1 << 24  # which bounds the temporaries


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


def scattered_rows(rows: Tensor, input_columns: Tensor, route_experts: Tensor, hidden: int) -> Tensor:
    """The gradient of that, by route. Columns that repeat add up in float64, where their order does not show."""
    out, step = rows.new_empty(len(rows), hidden), max(_VALUES_AT_A_TIME // rows.shape[1], 1)
    for own, experts, target in zip(rows.split(step), route_experts.split(step), out.split(step), strict=True):
        sums = own.new_zeros(target.shape, dtype=torch.float64)
        target.copy_(sums.scatter_add_(1, input_columns[experts.clamp(min=0)], own.double()))
    return out
