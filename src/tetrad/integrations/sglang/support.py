"""Which of SGLang's expert layers Tetrad computes exactly as SGLang means them."""

from typing import Any

from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from sglang.srt.utils import get_bool_env_var

from tetrad.formats.nvfp4 import NVFP4
from tetrad.integrations.engines import support
from tetrad.integrations.engines.sources import GPT_OSS, Source
from tetrad.integrations.engines.support import UnsupportedError
from tetrad.specs import activations

# SGLang writes its own choice for a model into the same setting as the user's. Other backends change the model's
# routing and the layer's sizes too.
_REPLACED_BACKENDS = "auto", "marlin", "triton"
_NATIVE_FOR_FP4_INPUTS = {"sm_100": "TRT-LLM", "sm_103": "TRT-LLM", "sm_120": "CUTLASS", "sm_121": "CUTLASS"}


def check(layer: Any, source: Source, arch: str, loads_whole_stacks: bool) -> None:
    """Raises UnsupportedError."""
    moe, options = layer.moe_runner_config, get_exec()
    backend, all_to_all = moe_settings.get_moe_runner_backend().value, moe_settings.get_moe_a2a_backend().value
    is_deepep, dispatched = all_to_all == "deepep", options.moe.deepep_dispatcher_output_dtype
    is_scaled = moe.routed_scaling_factor not in (None, 1)
    share = layer.intermediate_size_per_partition
    support.refuse_if(
        (
            backend not in _REPLACED_BACKENDS,
            f"the MoE runner backend is {backend}; Tetrad replaces only --moe-runner-backend marlin and triton",
        ),
        (all_to_all not in ("none", "deepep"), f"the all-to-all backend is {all_to_all}"),
        (is_deepep and dispatched not in ("auto", "bf16"), f"DeepEP is told to send {dispatched}"),
        (is_deepep and moe_settings.is_sbo_enabled(), "single-batch overlap needs signals from the kernel"),
        (get_lora().enable_lora or get_lora().lora_paths, "LoRA is enabled"),
        (
            options.offload.cpu_offload_gb > 0 or options.offload.offload_group_size > 0 or options.moe.kt_weight_path,
            "weights are offloaded to the CPU",
        ),
        (options.moe.enable_paged_experts or get_parallel().dwdp_size > 1, "SGLang moves the experts between calls"),
        (
            type(layer).__name__ not in ("FusedMoE", "DeepEPMoE"),
            f"this model has its own expert layer, {type(layer).__name__}",
        ),
        (moe.no_combine or moe.no_combine_rows, "this model sums their results itself"),
        (loads_whole_stacks, "this model loads them in a way that suits only 16 bits"),
        (
            layer.use_presharded_weights and source.padded(share) != share,
            f"the checkpoint is cut by rank, into {share} features that are no multiple of {source.unit}",
        ),
        (layer.with_bias and source.writer != GPT_OSS, "SGLang loads biases only for gpt-oss"),
        (
            moe.apply_router_weight_on_input and (moe.top_k > 1 or is_deepep),
            "router weights apply to their input, with DeepEP or a top-k above 1",
        ),
        (
            is_scaled and arch.startswith("gfx") and not is_deepep,
            "on AMD, SGLang's models and kernels do not agree on who applies routed_scaling_factor",
        ),
    )
    support.check_limits(layer.params_dtype, moe.top_k, layer.num_local_experts)
    support.check_sizes(source, layer.hidden_size, share * layer.moe_tp_size)
    activation(moe, source)


def activation(moe: Any, source: Source) -> activations.Activation:
    """As in SGLang's Triton kernel."""
    name, gated, alpha, clamp = moe.activation, moe.is_gated, moe.gemm1_alpha, moe.gemm1_clamp_limit
    if alpha is None and clamp is None and moe.gemm1_beta is None:
        if name == "silu" and gated:
            return activations.resolve(name, gated, limit=moe.swiglu_limit or None)
        if name in ("silu", "gelu", "gelu_tanh", "relu2") and not moe.swiglu_limit:
            return activations.resolve(name, gated)
    elif gated and clamp and not moe.swiglu_limit:
        if name == "situ":
            return activations.resolve(name, gated, alpha=alpha, beta=clamp)
        if name == "silu" and alpha is not None and moe.gate_up_interleaved == (source.writer == GPT_OSS):
            return activations.resolve("gpt_oss_swiglu", gated, limit=clamp, alpha=alpha, beta=moe.gemm1_beta)
    raise UnsupportedError(f"Tetrad does not have their activation ({name}, with these constants and this format)")


def native_kernel(source: Source, arch: str) -> str | None:
    """The kernel made for this chip that a layer would pick by itself. Tetrad has never been timed against one."""
    if arch.startswith("gfx"):
        return "AITER" if get_bool_env_var("SGLANG_USE_AITER") else None
    is_chosen = moe_settings.get_moe_runner_backend().is_auto()
    return _NATIVE_FOR_FP4_INPUTS.get(arch) if is_chosen and source.scheme.format is NVFP4 else None
