"""The whole expert layer."""

import warnings
from typing import cast

import torch
from torch import Tensor

from tetrad.api.adapters import Adapters, adaptation_of
from tetrad.api.layer_weights import LayerWeights, PackedLayer, pack_layer, repack_layer
from tetrad.api.packed_module import PackedModule
from tetrad.backends.operations import LayerTensors
from tetrad.formats import inputs
from tetrad.formats.catalog import layer_scheme_name
from tetrad.formats.weight import QuantizedWeight
from tetrad.specs import activations, checks
from tetrad.specs.adapters import Adaptation
from tetrad.specs.dtypes import INDICES, INT32
from tetrad.specs.routing import Masked, TopK
from tetrad.specs.selection import Logits, Selection, SelectionTensors


class Experts(PackedModule):
    """down(activation(gate(x), up(x))) for each route, weighted and summed per token.

    The weights are packed here, and no reference to them is kept. They move with `.to(device)`, and no cast
    changes them. They are left out of `state_dict()`: their order is private, so load them from a checkpoint.

    Args:
        gate, up: [E, I, H]. `gate` is None for an ungated layer, which computes down(activation(up(x))).
            If their formats differ, both are held in the narrowest one that has all their values.
        down: [E, H, I], in any format. With `input_format`, all three need one format and one type of scales.
        activation: "silu", "gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu" or "situ".
        input_format: x and the intermediate are quantized to it. "fp8" is for INT4, MXFP4 and NVFP4 weights, and
            "mxfp4" and "nvfp4" for weights of that format.
        batch_invariant: a token's bits are the same in any batch, at any position. Small batches get slower.
        limit: first cap the gate at `limit`, and clip up to [-limit, limit].
        alpha, beta: the constants of "gpt_oss_swiglu" (1.702 and 1) or "situ" (4 and 25).
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        expert_map: the default for `forward`.
        device: where to pack; by default, where the weights are.
        dtype: the one type of activations to accept. By default, both torch.bfloat16 and torch.float16.
        input_columns: integers [E, K], for gate and up of shape [E, I, K] whose columns were reordered: column c of
            expert e meets x[:, input_columns[e, c]]. Each call then gathers x once per route, which is slower.
    """

    gate_up: Tensor
    down: Tensor
    expert_map: Tensor | None
    input_columns: Tensor | None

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
        dtype: torch.dtype | None = None,
        input_columns: Tensor | None = None,
    ) -> None:
        super().__init__()
        if expert_map is not None:
            checks.tensor("expert_map", expert_map, INT32, ("global experts",))
        packed = pack_layer(
            LayerWeights(gate, up, down, gate_bias, up_bias, down_bias),
            activations.resolve(activation, gate is not None, limit, alpha, beta),
            input_kind=inputs.kind_named(input_format),
            batch_invariant=batch_invariant,
            dtype=dtype,
            device=None if device is None else torch.device(device),
            gathered=input_columns is not None,
        )
        self._runner = packed.runner
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        if expert_map is not None:
            expert_map = expert_map.to(packed.down.device, copy=True)
        if input_columns is not None:
            _check_columns(input_columns, (up.shape[0], up.shape[2]), self.hidden_size)
            _warn_of_gathering()
            input_columns = input_columns.to(packed.down.device, torch.int64, copy=True)
        self.register_buffer("gate_up", packed.gate_up, persistent=False)
        self.register_buffer("down", packed.down, persistent=False)
        self.register_buffer("expert_map", expert_map, persistent=False)
        self.register_buffer("input_columns", input_columns, persistent=False)

    @property
    def device(self) -> torch.device:
        return cast("Tensor", self._buffers["gate_up"]).device

    @property
    def format(self) -> str:
        """That of gate and up."""
        return self._runner.layer.gate_up.scheme.format.name

    @property
    def gated(self) -> bool:
        return self._runner.layer.activation.gated

    @property
    def input_format(self) -> str | None:
        return self._runner.layer.input_kind.name

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
        adapters: Adapters | None = None,
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        """x [T, H] -> [T, H], with int32 or int64 `topk_ids` and `topk_weights` of shape [T, top_k].

        `expert_map` is int32 [global experts], holding each one's local slot or -1. A route whose expert is
        negative, too large or not local is skipped, and a token with no other route gives zeros. `out` may be `x`.
        With `input_format="fp8"`, x may be float8_e4m3fn, with an FP32 `x_scale` for each 128 columns.
        `adapter_ids` [T] is each token's slot in `adapters`, or -1. With one slot, it may be left out.

        Without `out` and `input_format`, the result has gradients for x, `topk_weights` and the adapters.
        """
        routing = TopK(topk_ids, topk_weights, self._buffers["expert_map"] if expert_map is None else expert_map)
        if adapters is None and adapter_ids is None:
            return self._runner.run(self._tensors(x, x_scale), routing, out)
        return self._runner.run_adapted(self._tensors(x, x_scale), routing, adaptation_of(adapters, adapter_ids), out)

    def masked(self, x: Tensor, counts: Tensor, out: Tensor | None = None, *, x_scale: Tensor | None = None) -> Tensor:
        """x [E, capacity, H] -> [E, capacity, H], unweighted. Rows past `counts[e]` are neither read nor written."""
        return self._runner.run(self._tensors(x, x_scale), Masked(counts), out)

    def _tensors(self, x: Tensor, x_scale: Tensor | None) -> LayerTensors:
        buffers = cast("dict[str, Tensor]", self._buffers)  # as attributes they go through a slow __getattr__
        return LayerTensors(x, buffers["gate_up"], buffers["down"], x_scale, buffers["input_columns"])

    def reload(
        self,
        gate: QuantizedWeight | None,
        up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        input_columns: Tensor | None = None,
    ) -> None:
        """Replace the weights in place, so that captured CUDA graphs use the new ones. On an error nothing changes.

        A layer that has `input_columns` keeps them, unless new ones are given.
        """
        if input_columns is not None:
            if self.input_columns is None:
                raise ValueError("input_columns is given, but this layer was built without; build a new Experts")
            _check_columns(input_columns, self.input_columns.shape, self.hidden_size)
        weights = LayerWeights(gate, up, down, gate_bias, up_bias, down_bias)
        self._runner = repack_layer(weights, packed_layer_of(self)).runner
        if input_columns is not None and self.input_columns is not None:
            self.input_columns.copy_(input_columns)

    def extra_repr(self) -> str:
        layer = self._runner.layer
        sizes = f"experts={self.num_experts}, hidden={self.hidden_size}, intermediate={self.intermediate_size}"
        return f"{sizes}, format={layer_scheme_name(*layer.schemes)}, activation={layer.activation.name}"


def packed_layer_of(experts: Experts) -> PackedLayer:
    return PackedLayer(experts._runner, experts.gate_up, experts.down)


def run_adapted(experts: Experts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, adaptation: Adaptation) -> Tensor:
    """For a caller that owns the factors."""
    routing = TopK(topk_ids, topk_weights, experts.expert_map)
    return experts._runner.run_adapted(experts._tensors(x, None), routing, adaptation)


def run_from_logits(
    experts: Experts, x: Tensor, selection: Selection, to_select: SelectionTensors, out: Tensor | None
) -> Tensor:
    routing = Logits(*to_select, experts._buffers["expert_map"])
    return experts._runner.run_from_logits(selection, experts._tensors(x, None), routing, out)


def _check_columns(columns: Tensor, shape: checks.Shape, hidden: int) -> None:
    checks.tensor("input_columns", columns, INDICES, shape)
    if columns.min() < 0 or columns.max() >= hidden:
        raise ValueError(f"input_columns must be between 0 and {hidden - 1}")


def _warn_of_gathering() -> None:
    warnings.warn(
        "This layer's gate or up has shuffled groups (g_idx, actorder), so each call first gathers x once per route. "
        "The result is the same, but it is slower and needs more memory than with groups in order.",
        RuntimeWarning,
        stacklevel=3,
    )
