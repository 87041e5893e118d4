"""The whole engine. vLLM's CUDA wheel lacks its CPU attention, so without a GPU plain PyTorch stands in for that."""

import math
import os

import torch
from vllm import LLM, ModelRegistry, SamplingParams, _cpu_ops
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform

for stock in GptOssForCausalLM, Qwen3MoeForCausalLM:  # else vLLM starts a process to inspect each
    ModelRegistry.register_model(stock.__name__, stock)


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size], value_cache[slots // size, :, slots % size] = key, value


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    for blocks, length, start, stop in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        used, repeats = blocks[: math.ceil(length / key_cache.shape[2])].long(), query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(repeats, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:stop].transpose(0, 1).float() @ keys.mT * scale
        ages = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        window = options["sliding_window"] if options["sliding_window"] > 0 else length
        scores = scores.masked_fill((ages < 0) | (ages >= window), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if options["s_aux"] is not None:
            total = total.logaddexp(options["s_aux"].float()[:, None, None])
        output[start:stop] = ((scores - total).exp() @ values).transpose(0, 1)


if current_platform.is_cpu():
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = _store, _attend
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.cpu._is_amx_tile_supported = lambda: False  # that wheel lacks the linear layer for AMX too


def _methods(model):
    return {type(each.quant_method).__name__ for each in model.modules() if isinstance(each, RoutedExperts)}


def generate(folder, prompts, steps, quantize="", **options):
    """The classes that ran the experts; for each prompt, its new tokens and each step's 20 best log-probabilities."""
    sizes = {"max_model_len": 64, "max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.1}
    os.environ["TETRAD_QUANTIZE"] = quantize
    llm = LLM(folder, skip_tokenizer_init=True, **sizes, **options)
    sampling = SamplingParams(temperature=0, max_tokens=steps, logprobs=20, ignore_eos=True, detokenize=False)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return llm.apply_model(_methods)[0], [
        (list(result.token_ids), [{token: each.logprob for token, each in step.items()} for step in result.logprobs])
        for (result,) in (request.outputs for request in requests)
    ]
