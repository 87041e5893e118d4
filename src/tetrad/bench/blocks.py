"""What a case has around the routed experts: a router's inputs, a shared expert, adapters."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tetrad.bench.cases import ADAPTER_RANK, Shape
from tetrad.specs.adapters import LowRank

_NOT_CHOSEN = -1.0  # a logit well below those of the chosen experts, which lie between 0 and 1


def logits_for(ids: Tensor, scores: Tensor, experts: int) -> Tensor:
    """BF16 logits whose top k are these ids, with these scores."""
    logits = torch.full((len(ids), experts), _NOT_CHOSEN, dtype=torch.bfloat16, device=ids.device)
    return logits.scatter_(1, ids.long(), scores.bfloat16())


def router_matrix_for(logits: Tensor, x: Tensor) -> Tensor:
    """One that gives about these logits from x. That takes far fewer tokens than x has columns."""
    return (torch.linalg.pinv(x.double()) @ logits.double()).T.bfloat16().contiguous()


class SharedExpert(nn.Module):
    """SwiGLU in BF16, on cuBLAS."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__()
        generator = torch.Generator(device).manual_seed(1)
        self.gate_up = _normal(generator, 2 * shape.shared_width, shape.hidden)
        self.down = _normal(generator, shape.hidden, shape.shared_width)

    def forward(self, x: Tensor) -> Tensor:
        """In the type of x."""
        gate, up = functional.linear(x, self.gate_up.to(x.dtype)).chunk(2, dim=1)
        return functional.linear(functional.silu(gate) * up, self.down.to(x.dtype))


def seeded_adapters(shape: Shape, count: int, device: torch.device) -> dict[str, LowRank]:
    """By projection: A [count, E, rank, in] and B [count, E, out, rank]."""
    generator, stack = torch.Generator(device).manual_seed(2), (count, shape.experts)
    inward, outward = (shape.hidden, shape.intermediate), (shape.intermediate, shape.hidden)
    return {
        name: LowRank(_normal(generator, *stack, ADAPTER_RANK, columns), _normal(generator, *stack, rows, ADAPTER_RANK))
        for name, (columns, rows) in {"gate": inward, "up": inward, "down": outward}.items()
    }


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    """Matrices that keep the size of their input."""
    values: Tensor = torch.randn(shape, generator=generator, device=generator.device) / shape[-1] ** 0.5
    return values.bfloat16()
