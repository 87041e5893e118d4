"""What transformers' own experts modules hold, and what they compute between their two GEMMs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetrad.specs import activations
from tetrad.specs.adapters import LowRank


class Parameters(NamedTuple):
    """What is left to know of an experts module's, once they are packed."""

    shapes: dict[str, torch.Size]  # by name, in the module's order
    is_transposed: bool
    is_concatenated: bool
    says_is_transposed: bool  # Llama 4's does not, and PEFT then lays its adapters out the other way round

    @staticmethod
    def of(module: Any) -> "Parameters":
        shapes = {name: getattr(module, name).shape for name in matrices(module)}
        says_so = module.is_transposed and type(module).__name__ != "Llama4TextExperts"
        return Parameters(shapes, module.is_transposed, module.is_concatenated, says_so)

    def terms(self, name: str, left: Tensor, right: Tensor) -> dict[str, LowRank]:
        """By role, for left @ right being added to that parameter."""
        a, b = (left.mT, right.mT) if self.is_transposed else (right, left)
        a, b = a.contiguous(), b.contiguous()
        return {role: LowRank(a[None], rows[None]) for role, rows in _by_role(name, b, self.is_concatenated).items()}


def is_experts(module: Any) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Beneath the hook that device_map may have put around it."""
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", forward)


def matrices(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def sizes(module: Any) -> tuple[int, int, int]:
    """(E, H, I)."""
    return tuple((module.down_proj.mT if module.is_transposed else module.down_proj).shape)


def split(module: Any, name: str, stack: Tensor) -> dict[str, Tensor]:
    """A parameter's value as projections [E, N, K], or its bias as [E, N]."""
    return _by_role(name, stack.mT if module.is_transposed and stack.ndim == 3 else stack, module.is_concatenated)


def _by_role(name: str, stack: Tensor, is_concatenated: bool) -> dict[str, Tensor]:
    if not name.startswith("gate_up"):
        return {name.split("_")[0]: stack}
    gate, up = stack.chunk(2, 1) if is_concatenated else (stack[:, ::2], stack[:, 1::2])
    return {"gate": gate, "up": up}


def activate(module: Any, gate: Tensor | None, up: Tensor) -> Any:
    if gate is None:
        return module.act_fn(up)
    return module._apply_gate(
        torch.cat([gate, up], -1) if module.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
    )


def activation_options(module: Any) -> dict[str, Any] | None:
    """The arguments with which `Experts` computes the same, or None if there are none.

    Models state their formula only in code, and a config's `hidden_act` is often not all of it. So this tries each of
    Tetrad's formulas with the module's constants, and compares values, from tiny ones to far beyond any clamp.
    """
    if getattr(module, "has_post_expert_norm", False) or any(each.state_dict() for each in module.children()):
        return None
    steps = torch.cat([torch.logspace(-2, 3, 21, device="cpu"), torch.linspace(0, 8, 25, device="cpu")])
    gate, up = torch.cartesian_prod(*[torch.cat([steps, -steps])] * 2).T[:, :, None]
    wanted = activate(module, gate if module.has_gate else None, up)
    interleaved = torch.cat([gate, up], 1) if module.has_gate else up

    def constants(word: str) -> list[Any]:
        owners = (vars(each).items() for each in module.modules())
        return [
            None,
            *{value for name, value in itertools.chain(*owners) if word in name and type(value) in (int, float)},
        ]

    for name, *values in itertools.product(
        activations.FORMULAS, constants("limit"), constants("alpha"), constants("beta")
    ):
        try:
            found = activations.resolve(name, module.has_gate, *values).apply(interleaved)
        except ValueError:  # it does not take these constants
            continue
        if ((found - wanted).abs() <= 1e-5 * (wanted.abs() + up.abs())).all():
            return dict(zip(("activation", "limit", "alpha", "beta"), (name, *values), strict=True))
    return None
