"""humming-kernels as a rival: the same weights, inputs and routing, with the tuning that it chooses itself."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from tetrad.api import gemms
from tetrad.api.router import Router
from tetrad.bench.cases import Case
from tetrad.bench.rivals import glue
from tetrad.bench.workloads import Model, Workload
from tetrad.formats.bits import join_nibbles
from tetrad.formats.inputs import FP8_INPUT

_GEMM_TYPES = {"layer": "indexed", "indexed": "indexed", "masked": "grouped_masked", "contiguous": "grouped_contiguous"}
_GEMM_TYPES["dense"] = "dense"
_SCHEMES = {
    "int4": {"dtype": "uint4", "scale_dtype": "bfloat16"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


class Humming:
    name, kernel = "humming", ""

    def __init__(self, model: Model, cases: list[Case]) -> None:
        activation, gate, up = model.activation, model.gate, model.up
        if gate is None or activation.name not in ("silu", "gpt_oss_swiglu") or "input_columns" in model.options:
            raise ValueError("the Humming pipeline computes SwiGLU on groups in order, which this layer is not")
        if gate.global_scale is not None and gate.global_scale.ne(up.global_scale).any():  # type: ignore[arg-type]
            raise ValueError("the Humming pipeline has one global scale for gate and up, but this layer has two")
        self._model, self._cases, self._fp8 = model, cases, model.shape.input_kind is FP8_INPUT
        self._layer = functools.cache(self._make_layer)

    def serves(self, case: Case) -> bool:
        return not case.adapters and not (self._fp8 and self._model.up.format == "nvfp4")

    def _make_layer(self, stage: str, with_bias: bool, copy: int) -> Any:
        w, options = self._model.stages[stage], self._model.options
        experts, n, k = w.shape
        scheme = {**_SCHEMES[w.format], "group_size": w.group_size, "has_zero_point": w.zeros is not None}
        tensors = {
            "weight": w.codes,
            "weight_scale": w.scales.bfloat16() if w.scales.dtype == torch.float16 else w.scales,
        }
        if w.zeros is not None:  # packed along N
            tensors["zero_point"] = join_nibbles(w.zeros.mT).contiguous().view(torch.int32).mT
        if w.global_scale is not None:
            tensors["weight_scale_2"] = w.global_scale
        if with_bias and (biases := [options.get(f"{name}_bias") for name in stage.split("_")])[0] is not None:
            tensors["bias"] = torch.cat(biases, 1).bfloat16()  # type: ignore[arg-type]
        settings: dict[str, Any] = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "has_bias": "bias" in tensors}
        settings["input_config"] = {"dtype": "float8e4m3"} if self._fp8 else None  # a scale per token
        with w.device:
            count = None if stage == "dense" else experts
            layer = HummingLayer(n, k, scheme, num_experts=count, torch_dtype=torch.bfloat16, **settings)
        for name, tensor in tensors.items():
            target = getattr(layer, name)
            target.copy_(tensor.contiguous().view(target.dtype).view(target.shape))
        layer.transform()
        return layer

    def _gemm(self, stage: str, case: Case, copy: int = 0) -> tuple[Callable[..., Tensor], int]:
        """The GEMM and its tile height. Only the rows of its tuning table that some case uses are compiled."""
        layer, kind = self._layer(stage, case.form == "layer", copy), _GEMM_TYPES[case.form]
        sizes = [other.expected_rows for other in self._cases if _GEMM_TYPES[other.form] == kind]
        table = get_heuristics_config(layer.humming_config, gemm_type=kind)
        table = [row for row in table if any(row[0] < size <= row[1] for size in sizes)]
        block_m = next(tuning["block_shape"][0] for low, high, tuning in table if low < case.expected_rows <= high)
        configs = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(table)}
        return functools.partial(layer, valid_shape_m=case.expected_rows, **configs), block_m

    def prepare(self, work: Workload) -> Callable[[], object]:
        """The call to time. It fills `work.out`."""
        if work.stage == "layer":
            return self._prepare_layer(work)
        if work.stage == "dense":
            copies = [self._gemm("dense", work.case, copy)[0] for copy in range(work.copies)]
            return lambda: [gemm(work.x, work.out) for gemm in copies]
        gemm, block_m = self._gemm(work.stage, work.case)
        if work.case.form == "indexed":
            return functools.partial(gemm, work.x, work.out, top_k=work.top_k, **_align(work, block_m, work.ids))
        offsets = torch.nn.functional.pad(work.counts.cumsum(0), (1, 0))
        layout = work.counts if work.case.form == "masked" else offsets
        return functools.partial(gemm, work.x, work.out, expert_layout=layout)

    def _prepare_layer(self, work: Workload) -> Callable[[], object]:
        """Tetrad's `align`, charged once; gate_up; a fused SwiGLU; down; a fused weighted sum.

        With FP8, gate_up quantizes x itself, and Humming's own kernel fuses SwiGLU with quantizing, as under vLLM.
        From logits or x, Tetrad's fused top-k comes first. The router's matrix and a shared expert run on cuBLAS.
        """
        (gate_up, first_block), (down, second_block) = self._gemm("gate_up", work.case), self._gemm("down", work.case)
        shape, routes = work.case.shape, work.ids.numel()
        both, hidden, y = (
            work.x.new_empty(routes, n) for n in (2 * shape.intermediate, shape.intermediate, shape.hidden)
        )
        uncharged = None if second_block == first_block else _align(work, second_block, work.ids)
        activation, config = self._model.activation, self._layer("down", True, 0).humming_config
        gate, up = "a", "b"
        if math.isfinite(limit := activation.limit):
            gate, up = f"fminf(a, {limit}f)", f"fmaxf(fminf(b, {limit}f), -{limit}f)"
        formula = f"__fdividef({gate}, 1 + __expf(-{activation.alpha or 1.0}f * {gate})) * ({up} + {activation.beta}f)"

        start, router = work.case.start, Router(None, shape.top_k)
        shared = self._model.shared_expert if start == "x" else None

        def call() -> None:
            ids, weights, route_experts = work.ids, work.router_weights, work.route_experts
            if start != "ids":
                ids, weights = router.select(work.logits if start == "logits" else work.x @ work.router_matrix.T)
                route_experts = ids.flatten()
            routing = _align(work, first_block, ids)
            gate_up(work.x, both, top_k=shape.top_k, **routing)
            rows, scales = hidden, None
            if self._fp8:
                rows, _, scales = may_process_input(
                    config, both, activation_type="binary_split", activation_impl=formula
                )
            else:
                glue.swiglu(both, route_experts, hidden, activation)
            down(rows, y, scales, top_k=1, **(uncharged or routing))
            glue.weighted_sum(y, route_experts, weights, work.out)
            if shared:
                work.out += shared(work.x)

        return call


def _align(work: Workload, block_m: int, ids: Tensor) -> dict[str, Tensor]:
    tensors = gemms.align(ids, work.case.shape.experts * work.case.ranks, block_m, work.expert_map)
    return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tensors, strict=True))
