"""The whole expert layer."""

import warnings
from typing import Any

import torch
from torch import Tensor

from tetrad import activations, checks, ops, packing
from tetrad.backends import Layer
from tetrad.formats import ACTIVATION_DTYPES, FP8
from tetrad.layers import LayerRunner
from tetrad.packing import Matrix, PackedWeight
from tetrad.weights import FLOATS, QuantizedWeight


class Experts(torch.nn.Module):
    """down(activation(gate(x), up(x))) for each route, weighted and summed per token. For inference only.

    The weights are packed here, and no reference to them is kept. They move with `.to(device)`, but are left out of
    `state_dict()`: their order is private, so load them from a checkpoint.

    Args:
        gate, up: [E, I, H]. `gate` is None for an ungated layer, which computes down(activation(up(x))).
        down: [E, H, I]. All three have one format and one type of scales.
        activation: "silu", "gelu", "gelu_tanh", "relu2", "gpt_oss_swiglu" or "situ".
        input_format: x and the intermediate are quantized to it. "fp8" is for INT4 and MXFP4 weights, and "mxfp4" and
            "nvfp4" for weights of that format.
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
        check_dtype(dtype)
        function = activations.resolve(activation, gate is not None, limit, alpha, beta)
        gemms = _matrices(gate, up, down, gate_bias, up_bias, down_bias, input_columns is not None)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        if expert_map is not None:
            checks.tensor("expert_map", expert_map, ops.INT32, ("global experts",))

        device = up.device if device is None else torch.device(device)
        if input_columns is not None:
            _check_columns(input_columns, up, self.hidden_size)
            input_columns = input_columns.to(device, torch.int64, copy=True)
        scheme = packing.choose_scheme([*gemms[0], *gemms[1]], input_format)
        packed = [packing.allocate(matrices, scheme, device) for matrices in gemms]
        self._dtypes = ACTIVATION_DTYPES if dtype is None else (dtype,)
        biases, gathered = (packed[0].has_bias, packed[1].has_bias), 0 if input_columns is None else up.shape[2]
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        self._layer = Layer(*sizes, *biases, bool(batch_invariant), function, scheme, gathered, input_format == FP8)
        self._write(gemms, packed)
        self.register_buffer("gate_up", packed[0].data, persistent=False)
        self.register_buffer("down", packed[1].data, persistent=False)
        expert_map = None if expert_map is None else expert_map.to(device, copy=True)
        self.register_buffer("expert_map", expert_map, persistent=False)
        self.register_buffer("input_columns", input_columns, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    @property
    def format(self) -> str:
        return self._layer.scheme.format

    @property
    def input_format(self) -> str | None:
        return self._layer.input_format

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
    ) -> Tensor:
        """x [T, H] -> [T, H], with int32 or int64 `topk_ids` and `topk_weights` of shape [T, top_k].

        `expert_map` is int32 [global experts], holding each one's local slot or -1. A route whose expert is
        negative, too large or not local is skipped, and a token with no other route gives zeros. `out` may be `x`.
        With `input_format="fp8"`, x may be float8_e4m3fn, with an FP32 `x_scale` for each 128 columns.
        """
        expert_map = self._buffers["expert_map"] if expert_map is None else expert_map
        return self._run(False, x, topk_ids, topk_weights, expert_map, out, x_scale)

    def masked(self, x: Tensor, counts: Tensor, out: Tensor | None = None, *, x_scale: Tensor | None = None) -> Tensor:
        """x [E, capacity, H] -> [E, capacity, H], unweighted. Rows past `counts[e]` are neither read nor written."""
        return self._run(True, x, counts, None, None, out, x_scale)

    def _run(
        self, masked: bool, x: Tensor, ids: Tensor, weights: Any, expert_map: Any, out: Tensor | None, x_scale: Any
    ) -> Tensor:
        own: dict[str, Any] = self._buffers  # attribute access goes through Module.__getattr__, which is slow
        gate_up, down, columns = own["gate_up"], own["down"], own["input_columns"]
        return self._runner(masked, x, gate_up, down, ids, weights, expert_map, out, columns, None, x_scale)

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
        gemms = _matrices(gate, up, down, gate_bias, up_bias, down_bias, self.input_columns is not None)
        (experts, hidden, intermediate), scheme = self._layer[:3], self._layer.scheme
        for name, w, shape in (
            ("up", up, (experts, intermediate, self._layer.gathered or hidden)),
            ("down", down, (experts, hidden, intermediate)),
        ):
            if w.shape != shape:
                raise ValueError(f"{name} must have this layer's shape {list(shape)}, got {list(w.shape)}")
        given = packing.choose_scheme([*gemms[0], *gemms[1]], None)
        if given != scheme.packed_for(None):
            raise ValueError(f"gate, up and down are {given.name}, but this layer holds {scheme.name}")
        if (gate is not None) != self._layer.activation.gated:
            raise ValueError("gate must be None exactly if the layer was built without one")
        first, second = self._layer.gemms()
        if [any(matrix.bias is not None for matrix in matrices) for matrices in gemms] != [first[2], second[2]]:
            raise ValueError("gate_bias, up_bias and down_bias must be given for the same projections as at first")
        packed = [PackedWeight(self.gate_up, *first, scheme=scheme), PackedWeight(self.down, *second, scheme=scheme)]
        self._write(gemms, packed)

    def _write(self, gemms: list[list[Matrix]], packed: list[PackedWeight]) -> None:
        """Whatever can fail does so before the first write."""
        fp16_fault = packing.check_values([*gemms[0], *gemms[1]], self._layer.scheme)
        self._runner = LayerRunner(self._layer, self._dtypes, fp16_fault)
        for matrices, target in zip(gemms, packed, strict=True):
            packing.write(matrices, target)

    def extra_repr(self) -> str:
        sizes = f"experts={self.num_experts}, hidden={self.hidden_size}, intermediate={self.intermediate_size}"
        return f"{sizes}, format={self._layer.scheme.name}, activation={self._layer.activation.name}"


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in ACTIVATION_DTYPES:
        raise ValueError(f"dtype {dtype} is not supported: activations are torch.bfloat16 or torch.float16")


def _check_columns(columns: Tensor, up: QuantizedWeight, hidden: int) -> None:
    checks.tensor("input_columns", columns, (torch.int32, torch.int64), (up.shape[0], up.shape[2]))
    if columns.min() < 0 or columns.max() >= hidden:
        raise ValueError(f"input_columns must be between 0 and {hidden - 1}")
    warnings.warn(
        "This layer's gate or up has shuffled groups (g_idx, actorder), so each call first gathers x once per route. "
        "The result is the same, but it is slower and needs more memory than with groups in order.",
        RuntimeWarning,
        stacklevel=3,
    )


def _matrices(
    gate: QuantizedWeight | None,
    up: QuantizedWeight,
    down: QuantizedWeight,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    gathered: bool,
) -> list[list[Matrix]]:
    """The checked matrices of the first GEMM and of the second."""
    checks.instance("up", up, QuantizedWeight)
    if len(up.shape) != 3:
        raise ValueError(f"up must have shape [experts, intermediate, hidden], got {list(up.shape)}")
    if gate is None and gate_bias is not None:
        raise ValueError("gate_bias is given, but gate is None")
    checks.instance("down", down, QuantizedWeight)
    experts, intermediate, columns = up.shape
    hidden = down.shape[-2] if gathered else columns

    def checked(name: str, weight: QuantizedWeight, bias: Tensor | None, n: int, k: int) -> Matrix:
        checks.instance(name, weight, QuantizedWeight)
        if weight.shape != (experts, n, k):
            raise ValueError(f"{name} must have shape {[experts, n, k]} to match up, got {list(weight.shape)}")
        if weight.device != up.device:
            raise ValueError(f"{name} is on device {weight.device}, but up is on {up.device}")
        if bias is not None:
            checks.tensor(f"{name}_bias", bias, FLOATS, (experts, n))
        return Matrix(name, weight, bias)

    first = [] if gate is None else [checked("gate", gate, gate_bias, intermediate, columns)]
    first.append(checked("up", up, up_bias, intermediate, columns))
    return [first, [checked("down", down, down_bias, hidden, intermediate)]]
