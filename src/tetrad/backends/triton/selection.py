"""A router's choice. A program has one token. backends/cuda/kernels/select_experts.cuh has the words."""

import triton
import triton.language as tl

from tetrad.specs import selection
from tetrad.specs.limits import MAX_GROUPS, MAX_TOP_K

_SOFTMAX, _SIGMOID = (tl.constexpr(list(selection.SCORES).index(name)) for name in ("softmax", "sigmoid"))
_TINY_SUM, _SLOTS, _GROUPS = tl.constexpr(selection.TINY_SUM), tl.constexpr(MAX_TOP_K), tl.constexpr(MAX_GROUPS)
_MAGNITUDE = tl.constexpr((1 << 31) - 1)  # an FP32's bits without its sign
# Keys are signed here, and those of all numbers are larger than these.
_EXCLUDED, _NAN_KEY = tl.constexpr(2 - (1 << 31)), tl.constexpr(3 - (1 << 31))
# Outside these, log(1 + exp(z)) is exp(z) - exp(2 z) / 2 and z, to FP32's precision. 1 + exp(z) would lose the former.
_SOFTPLUS_IS_A_SERIES_TO, _SOFTPLUS_IS_LINEAR_FROM = tl.constexpr(-5.5), tl.constexpr(20.0)


@triton.jit
def _key_of(merit: tl.tensor) -> tl.tensor:
    bits = merit.to(tl.int32, bitcast=True)
    magnitude = bits & _MAGNITUDE
    return tl.where(merit != merit, _NAN_KEY, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _merit_of(key: tl.tensor) -> tl.tensor:
    """_NAN_KEY gives a NaN."""
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _first_best(keys: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys), places, _MAGNITUDE))


@triton.jit
def _scores(logits: tl.tensor, counts: tl.tensor, score: tl.tensor) -> tl.tensor:
    """Only the logits where `counts` holds take part in a softmax's sum."""
    if score == _SOFTMAX:
        powers = tl.exp(logits - tl.max(tl.where(counts, logits, -float("inf"))))
        scores = powers / tl.sum(tl.where(counts, powers, 0.0))
    elif score == _SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        powers = tl.exp(logits)
        softplus = tl.where(logits < _SOFTPLUS_IS_A_SERIES_TO, powers - powers * powers / 2, tl.log(1 + powers))
        scores = tl.sqrt(tl.where(logits > _SOFTPLUS_IS_LINEAR_FROM, logits, softplus))
    return scores


@triton.jit
def _in_kept_groups(
    keys: tl.tensor, places: tl.tensor, size: tl.tensor, groups: tl.tensor, kept_groups: tl.tensor, biased: tl.tensor
) -> tl.tensor:
    """The keys, with the other groups' excluded."""
    numbers, group_keys = tl.arange(0, _GROUPS), tl.full([_GROUPS], _EXCLUDED, tl.int32)
    for group in range(groups):
        own = tl.where(places // size == group, keys, _EXCLUDED)
        key = tl.max(own)
        if biased:
            second = tl.max(tl.where(places == _first_best(own, places), _EXCLUDED, own))
            key = _key_of(_merit_of(key) + _merit_of(second))
        group_keys = tl.where(numbers == group, key, group_keys)
    kept = tl.full(keys.shape, _EXCLUDED, tl.int32)
    for _ in range(kept_groups):
        best = _first_best(group_keys, numbers)
        kept = tl.where(places // size == best, keys, kept)
        group_keys = tl.where(numbers == best, _EXCLUDED, group_keys)
    return kept


@triton.jit
def tetrad_select_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    selection_bias: tl.tensor,
    expert_scale: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    has_bias: tl.tensor,
    has_selection_bias: tl.tensor,
    has_expert_scale: tl.tensor,
    score: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    kept_groups: tl.tensor,
    renormalize: tl.tensor,
    scale: tl.tensor,
    MOST_EXPERTS: tl.constexpr,
) -> None:
    token, places, slots = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_EXPERTS), tl.arange(0, _SLOTS)
    exists = places < experts
    merits = tl.load(logits + token * experts + places, exists, other=0).to(tl.float32)
    if has_bias:
        merits += tl.load(bias + places, exists, other=0)
    scores = _scores(merits, exists & (_key_of(merits) != _NAN_KEY), score)
    if has_selection_bias:
        merits = scores + tl.load(selection_bias + places, exists, other=0)
    keys = tl.where(exists, _key_of(merits), _EXCLUDED)
    if kept_groups < groups:
        keys = _in_kept_groups(keys, places, experts // groups, groups, kept_groups, has_selection_bias)

    chosen, shares = tl.zeros([_SLOTS], tl.int32), tl.zeros([_SLOTS], tl.float32)
    for slot in range(top_k):
        expert = _first_best(keys, places)
        keys = tl.where(places == expert, _EXCLUDED, keys)
        chosen = tl.where(slots == slot, expert, chosen)
        shares = tl.where(slots == slot, tl.sum(tl.where(places == expert, scores, 0.0)), shares)

    if renormalize:
        shares /= tl.sum(shares) + _TINY_SUM
    shares *= scale
    if has_expert_scale:
        shares *= tl.load(expert_scale + chosen)
    tl.store(ids + token * top_k + slots, chosen, slots < top_k)
    tl.store(weights + token * top_k + slots, shares, slots < top_k)
