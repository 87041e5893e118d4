"""The whole engine, with PyTorch's attention."""

import sglang
import torch

PLAIN = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "grammar_backend": "none"}
PLAIN |= {"disable_cuda_graph": True, "disable_overlap_schedule": True, "disable_radix_cache": True}


def generate(folders, prompts, steps):
    """For each folder, whose weights replace the last one's: each prompt's new tokens and best log-probabilities."""
    device, options = "cuda" if torch.cuda.is_available() else "cpu", {"max_total_tokens": 256, "context_length": 64}
    if device == "cuda":  # with a BF16 cache its RoPE writes the keys, which the PyTorch form cannot
        options["dtype"] = "float16"
    engine = sglang.Engine(
        model_path=folders[0], device=device, skip_tokenizer_init=True, log_level="info", **PLAIN, **options
    )
    sampling, results = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}, []
    try:
        for folder in folders:
            if results:
                assert any(engine.flush_cache().success for _ in range(100))  # finished requests linger for a step
                succeeded, message, *_ = engine.update_weights_from_disk(folder)
                assert succeeded, message
            replies = engine.generate(
                input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=20
            )
            results.append([(reply["output_ids"], _best(reply)) for reply in replies])
    finally:
        engine.shutdown()
    return results


def _best(reply):
    return [{token: value for value, token, _ in step} for step in reply["meta_info"]["output_top_logprobs"]]
