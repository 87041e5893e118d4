"""Judging what an engine generates from a tiny model."""

import torch

_source = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(64, (length,), generator=_source).tolist() for length in (12, 5, 9)]  # graphs pad them
STEPS = 4


def assert_follows(results, reference):
    """`results` has for each prompt its new tokens, and each step's 20 best log-probabilities by token."""
    errors = []
    for prompt, (tokens, best) in zip(PROMPTS, results, strict=True):
        logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.float().log_softmax(-1)
        errors += [value - expected[i, token] for i, step in enumerate(best) for token, value in step.items()]
    print(f"worst log-probability: {(worst := torch.stack(errors).abs().max()):.3f}")
    assert len(errors) >= 240 and worst < 0.06
