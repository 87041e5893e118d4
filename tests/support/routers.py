"""What a router must choose, for one token at a time, in Python's floats."""

import math

import torch


def _best_first(indices, merits):
    return sorted(indices, key=lambda i: (math.inf, 1, i) if math.isnan(merits[i]) else (-merits[i], 0, i))


def _scores(logits, score):
    if score == "sigmoid":
        return [math.exp(min(z, 0)) / (1 + math.exp(-abs(z))) for z in logits]
    if score == "sqrt_softplus":
        return [math.sqrt(max(z, 0) + math.log1p(math.exp(-abs(z)))) for z in logits]
    numbers = [z for z in logits if not math.isnan(z)]
    largest = max(numbers)
    total = math.fsum(math.exp(z - largest) for z in numbers)
    return [math.exp(z - largest) / total for z in logits]


def choice(
    logits, top_k, score="softmax", selection_bias=None, groups=(1, 1), renormalize=True, scale=1, expert_scale=None
):
    """The ids, and their weights in float64."""
    all_ids, all_weights = [], []
    for token in logits.tolist():
        scores, (count, kept), merits, leaders = _scores(token, score), groups, token, 1
        if selection_bias is not None:
            merits, leaders = [s + b for s, b in zip(scores, selection_bias.tolist(), strict=True)], 2
        size = len(token) // count
        members = [range(start, start + size) for start in range(0, len(token), size)]
        group_merits = [sum(merits[e] for e in _best_first(own, merits)[:leaders]) for own in members]
        candidates = [e for group in _best_first(range(count), group_merits)[:kept] for e in members[group]]
        ids = _best_first(candidates, merits)[:top_k]
        divisor = sum(scores[e] for e in ids) + 1e-20 if renormalize else 1
        all_ids.append(ids)
        all_weights.append([scores[e] / divisor * scale for e in ids])
    ids, weights = torch.tensor(all_ids), torch.tensor(all_weights, dtype=torch.float64)
    if expert_scale is not None:
        weights *= expert_scale.cpu()[ids]
    return ids.to(logits.device), weights.to(logits.device)


def assert_choice(got, logits, top_k, **options):
    ids, weights = choice(logits, top_k, **options)
    assert (got[0].dtype, got[1].dtype) == (torch.int32, torch.float32) and got[0].tolist() == ids.tolist()
    torch.testing.assert_close(got[1].double(), weights, rtol=2e-4, atol=1e-30, equal_nan=True)
