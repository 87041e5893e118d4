"""The modules that take the place of transformers' experts and linear layers."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tetrad.api import gemms
from tetrad.api.arguments import check_fp16
from tetrad.api.experts import Experts, packed_layer_of, run_adapted
from tetrad.api.layer_weights import unpack_layer
from tetrad.api.packed_module import PackedModule
from tetrad.formats.weight import QuantizedWeight
from tetrad.integrations.transformers import stock
from tetrad.packing.weight import PackedWeight, pack
from tetrad.specs.adapters import Adaptation, LowRank

Unpacked = dict[str, tuple[QuantizedWeight, Tensor | None]]  # by role: the stack and its biases

_BLOCK_M = 8  # any value gives the same tiles


class _Matrices(PackedModule):
    """A packed weight and its bias, which move with the model. `modes` holds input_format and batch_invariant."""

    data: Tensor
    bias: Tensor | None

    def __init__(
        self, w: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype, modes: dict[str, Any]
    ) -> None:
        super().__init__()
        packed = pack(w.to(device), input_format=modes["input_format"])
        check_fp16(dtype, packed.fp16_fault)
        self._n, self._k, self._is_one_matrix = packed.n, packed.k, packed.dense
        self._scheme, self._fp16_fault = packed.scheme, packed.fp16_fault
        self.register_buffer("data", packed.data, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.to(device, torch.float32), persistent=False)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(
            self.data, self._n, self._k, dense=self._is_one_matrix, scheme=self._scheme, fp16_fault=self._fp16_fault
        )

    def extra_repr(self) -> str:
        return f"shape={list(self.packed.shape)}, format={self.packed.scheme.name}, bias={self.bias is not None}"


class PackedLinear(_Matrices):
    """With `order`, the matrix's column c meets x[..., order[c]]."""

    order: Tensor | None
    has_bias: bool  # these two are the stock module's
    packed_parameters: int

    def __init__(
        self,
        w: QuantizedWeight,
        bias: Tensor | None,
        order: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        modes: dict[str, Any],
    ) -> None:
        super().__init__(w, bias, device, dtype, modes)
        (self.out_features, self.in_features), self.compute_dtype, self._modes = w.shape, dtype, modes
        self.register_buffer("order", None if order is None else order.to(device), persistent=False)
        self._copy = nn.Module()  # unlike this module's own buffers, its `values` follow a cast of the model
        self._copy.register_buffer("values", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.to(self.data.device, self.compute_dtype)  # device_map's hooks sit on whole decoder layers
        rows = rows if self.order is None else rows[..., self.order]
        return gemms.linear(rows, self.packed, self.bias, **self._modes).to(x.device, x.dtype)

    @property
    def weight(self) -> Tensor:
        """For the few models that use a linear layer's matrix without calling it."""
        if self._copy.values is None:
            message = (
                f"Something reads the .weight of a packed linear layer, so a {self.compute_dtype} copy of it is kept."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            values = self.packed.unpack().dequantize(self.compute_dtype)
            self._copy.values = values if self.order is None else values[:, self.order.argsort()]
        return self._copy.get_buffer("values")


class PackedExperts(nn.Module):
    has_bias: bool
    packed_parameters: int

    def __init__(self, experts: Experts, dtype: torch.dtype, stock_parameters: stock.Parameters) -> None:
        super().__init__()
        self.experts, self.num_experts, self.compute_dtype = experts, experts.num_experts, dtype
        self.stock_parameters = stock_parameters

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, terms: dict[str, LowRank] | None = None
    ) -> Tensor:
        """`terms` are those of PEFT's adapters."""
        call = hidden_states.to(self.compute_dtype), top_k_index, top_k_weights
        y: Tensor = run_adapted(self.experts, *call, Adaptation(terms)) if terms else self.experts(*call)
        return y.to(hidden_states.dtype)

    @property
    def input_columns(self) -> Tensor | None:
        return self.experts.input_columns

    def unpack(self) -> Unpacked:
        return unpack_layer(packed_layer_of(self.experts))


class UnfusedExperts(PackedModule):
    """Tetrad's GEMMs around the model's own code, for an activation or a norm that `Experts` does not have."""

    input_columns: Tensor | None
    has_bias: bool
    packed_parameters: int

    def __init__(
        self, original: Any, arguments: dict[str, Any], device: torch.device, dtype: torch.dtype, modes: dict[str, Any]
    ) -> None:
        super().__init__()
        self.original, self.compute_dtype, self._modes = original, dtype, modes
        self.num_experts, self.stock_parameters = arguments["up"].shape[0], stock.Parameters.of(original)
        roles = (role for role in ("gate", "up", "down") if arguments[role] is not None)
        self.matrices = nn.ModuleDict(
            {role: _Matrices(arguments[role], arguments.get(f"{role}_bias"), device, dtype, modes) for role in roles}
        )
        columns = arguments.get("input_columns")
        self.register_buffer("input_columns", None if columns is None else columns.to(device), persistent=False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing, top_k = gemms.align(top_k_index, self.num_experts, _BLOCK_M), top_k_index.shape[1]
        experts, x = top_k_index.flatten().clamp(0, self.num_experts - 1), hidden_states
        if self.input_columns is not None:
            x, top_k = x.repeat_interleave(top_k, 0).gather(1, self.input_columns[experts]), 1

        def project(role: str, rows: Tensor, top_k: int) -> Tensor:
            matrices: Any = self.matrices[role]
            options = {"top_k": top_k, "block_m": _BLOCK_M, **self._modes}
            y = gemms.indexed(rows.to(self.compute_dtype), matrices.packed, *routing, **options)
            return y if matrices.bias is None else y + matrices.bias[experts]

        gate = project("gate", x, top_k) if "gate" in self.matrices else None
        y = project("down", stock.activate(self.original, gate, project("up", x, top_k)), 1)
        if getattr(self.original, "has_post_expert_norm", False):
            y = self.original._apply_post_expert_norm(y, experts)
        live = experts.view_as(top_k_index) == top_k_index  # other rows were never written
        weighted = y.unflatten(0, live.shape) * top_k_weights.float()[..., None]
        return torch.where(live[..., None], weighted, 0).sum(1).to(hidden_states.dtype)

    def unpack(self) -> Unpacked:
        matrices: Any = self.matrices
        return {role: (each.packed.unpack(), each.bias) for role, each in matrices.items()}
