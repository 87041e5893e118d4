"""The whole expert layer."""

from typing import Any

import torch
from torch import Tensor

from tetrad import activations, checks, operators, ops, packing, repeats
from tetrad.backends import Layer
from tetrad.packing import Matrix, PackedWeight
from tetrad.routing import MAX_TOP_K
from tetrad.weights import FLOATS, QuantizedWeight


class Experts(torch.nn.Module):
    """down(activation(gate(x), up(x))) for each route, weighted and summed per token. For inference only.

    The weights are packed here, and no reference to them is kept. They move with `.to(device)`, but are left out of
    `state_dict()`: their order is private, so load them from a checkpoint.

    Args:
        gate, up: [E, I, H]. `gate` is None for an ungated layer, which computes down(activation(up(x))).
        down: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu" or "situ".
        input_format: must be None: activations stay in BF16.
        batch_invariant: a token's bits are the same in any batch, at any position. Small batches get slower.
        limit: first cap the gate at `limit`, and clip up to [-limit, limit].
        alpha, beta: the constants of "gpt_oss_swiglu" (1.702 and 1) or "situ" (4 and 25).
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        expert_map: the default for `forward`.
        device: where to pack; by default, where the weights are.
    """

    gate_up: Tensor
    down: Tensor
    expert_map: Tensor | None

    def __init__(
        self,
        gate: QuantizedWeight | None,
        up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        activation: str = "silu",
        input_format: str | None = None,
        batch_invariant: bool = False,
        limit: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        expert_map: Tensor | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if input_format is not None:
            raise ValueError(f"input_format {input_format!r} is not supported: activations stay in BF16")
        function = activations.resolve(activation, gate is not None, limit, alpha, beta)
        gemms = _matrices(gate, up, down, gate_bias, up_bias, down_bias)
        self.num_experts, self.intermediate_size, self.hidden_size = up.shape
        if expert_map is not None:
            checks.tensor("expert_map", expert_map, ops.INT32, ("global experts",))

        device = up.device if device is None else torch.device(device)
        packed = [packing.allocate(matrices, device) for matrices in gemms]
        _write(gemms, packed)
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        self._layer = Layer(*sizes, packed[0].has_bias, packed[1].has_bias, bool(batch_invariant), function)
        self.register_buffer("gate_up", packed[0].data, persistent=False)
        self.register_buffer("down", packed[1].data, persistent=False)
        expert_map = None if expert_map is None else expert_map.to(device, copy=True)
        self.register_buffer("expert_map", expert_map, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """x [T, H] -> [T, H], with int32 or int64 `topk_ids` and `topk_weights` of shape [T, top_k].

        `expert_map` is int32 [global experts], holding each one's local slot or -1. A route whose expert is
        negative, too large or not local is skipped, and a token with no other route gives zeros. `out` may be `x`.
        """
        expert_map = self._buffers["expert_map"] if expert_map is None else expert_map
        return self._run(False, x, topk_ids, topk_weights, expert_map, out)

    def masked(self, x: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
        """x [E, capacity, H] -> [E, capacity, H], unweighted. Rows past `counts[e]` are neither read nor written."""
        return self._run(True, x, counts, None, None, out)

    def _run(self, masked: bool, x: Tensor, ids: Tensor, weights: Any, expert_map: Any, out: Tensor | None) -> Tensor:
        """In the masked form, `ids` holds the counts."""
        buffers: dict[str, Any] = self._buffers  # attribute access goes through Module.__getattr__, which is slow
        gate_up, down, layer = buffers["gate_up"], buffers["down"], self._layer
        key = repeats.signature((layer, masked, gate_up.device), x, ids, weights, expert_map, out)
        if key is not None and (repeat := repeats.known.get(key)):
            out = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
            repeat(x, gate_up, down, ids, weights, expert_map, out)
            return out

        leading = (layer.experts, "capacity") if masked else ("tokens",)
        checks.tensor("x", x, ops.BF16, (*leading, layer.hidden), gate_up.device)
        if masked:
            ops.check_counts(x, ids)
        else:
            ops.check_top_k(ids, expert_map, x)
            checks.integer("top_k, the width of topk_ids,", ids.shape[1], 1, MAX_TOP_K)
            checks.tensor("topk_weights", weights, FLOATS, ids.shape, x.device)
        out = ops.output(out, x, x.shape)
        tensors = x, gate_up, down, ids, weights, expert_map, out
        if key is None:
            settings = layer.intermediate, layer.gate_up_bias, layer.down_bias, layer.invariant, *layer.activation
            operators.experts(*tensors, *settings)
        else:
            repeats.remember(key, operators.run_layer(layer, *tensors))
        return out

    def reload(
        self,
        gate: QuantizedWeight | None,
        up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """Replace the weights in place, so that captured CUDA graphs use the new ones. On an error nothing changes."""
        gemms = _matrices(gate, up, down, gate_bias, up_bias, down_bias)
        shape = (self.num_experts, self.intermediate_size, self.hidden_size)
        if up.shape != shape:
            raise ValueError(f"up must have this layer's shape {list(shape)}, got {list(up.shape)}")
        if (gate is not None) != self._layer.activation.gated:
            raise ValueError("gate must be None exactly if the layer was built without one")
        first, second = self._layer.gemms()
        if [any(matrix.bias is not None for matrix in matrices) for matrices in gemms] != [first[2], second[2]]:
            raise ValueError("gate_bias, up_bias and down_bias must be given for the same projections as at first")
        _write(gemms, [PackedWeight(self.gate_up, *first), PackedWeight(self.down, *second)])

    def extra_repr(self) -> str:
        sizes = f"experts={self.num_experts}, hidden={self.hidden_size}, intermediate={self.intermediate_size}"
        return f"{sizes}, format=int4, activation={self._layer.activation.name}"


def _matrices(
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> list[list[Matrix]]:
    """The checked matrices of the first GEMM and of the second."""
    checks.instance("up", up, QuantizedWeight)
    if len(up.shape) != 3:
        raise ValueError(f"up must have shape [experts, intermediate, hidden], got {list(up.shape)}")
    if gate is None and gate_bias is not None:
        raise ValueError("gate_bias is given, but gate is None")
    experts, intermediate, hidden = up.shape

    def checked(name: str, weight: QuantizedWeight, bias: Tensor | None, n: int, k: int) -> Matrix:
        checks.instance(name, weight, QuantizedWeight)
        if weight.shape != (experts, n, k):
            raise ValueError(f"{name} must have shape {[experts, n, k]} to match up, got {list(weight.shape)}")
        if weight.device != up.device:
            raise ValueError(f"{name} is on device {weight.device}, but up is on {up.device}")
        if bias is not None:
            checks.tensor(f"{name}_bias", bias, FLOATS, (experts, n))
        return Matrix(name, weight, bias)

    first = [] if gate is None else [checked("gate", gate, gate_bias, intermediate, hidden)]
    first.append(checked("up", up, up_bias, intermediate, hidden))
    return [first, [checked("down", down, down_bias, hidden, intermediate)]]


def _write(gemms: list[list[Matrix]], packed: list[PackedWeight]) -> None:
    factors = [packing.choose_factors(matrices) for matrices in gemms]  # whatever can fail, before the first write
    for arguments in zip(gemms, factors, packed, strict=True):
        packing.write(*arguments)
