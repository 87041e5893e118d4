// A router's choice: from one token's logits to its top-k ids and weights, by a whole block.
//
// Experts are ranked by their *merit*: score + selection_bias, or without that bias the logit itself, which ranks as
// the score does but cannot saturate. There is a thread for each expert. Together they find a bar that the top k all
// reach and few others do, and each of those *candidates* counts the better ones. At one token a layer waits for
// this, so no warp has a long run of its own.
#pragma once
#include "ptx/arithmetic.cuh"
#include "ptx/threads.cuh"
#include "routing/ranking.cuh"

enum Score { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };  // specs/selection.py has these in PyTorch
enum LogitType { FP32_LOGITS, BF16_LOGITS, FP16_LOGITS };

constexpr int MAX_SELECT_THREADS = 1024;
constexpr float TINY_SUM = 1e-20f;
constexpr float SOFTPLUS_IS_LINEAR_FROM = 20;

struct SelectArgs {
  const void* logits;
  const float *bias, *selection_bias, *expert_scale;  // each may be null
  int* ids;
  float* weights;
  LogitType logit_type;
  Score score;
  int experts, top_k, groups, kept_groups, renormalize;
  float scale;
};

DEV float logit_of(const SelectArgs& args, int token, int expert) {
  const u64 at = (u64)token * args.experts + expert;
  const float bias = args.bias ? args.bias[expert] : 0.f;
  if (args.logit_type == FP32_LOGITS) return ((const float*)args.logits)[at] + bias;
  const u16 bits = ((const u16*)args.logits)[at];
  return (args.logit_type == BF16_LOGITS ? widen<Bf16>(bits, 0) : widen<F16>(bits, 0)) + bias;
}

// Every lane gets the same bits.
DEV float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_sync(ALL_LANES, value, threadIdx.x ^ distance);
  return value;
}

// A NaN logit takes no part in these.
struct SoftmaxTerms { float largest, sum; };

DEV SoftmaxTerms softmax_terms(const float* logits, const Key* keys, int experts) {
  __shared__ float of_warp[MAX_SELECT_THREADS / 32];
  const float largest = merit_of(__reduce_max_sync(ALL_LANES, best_of_lane(keys, 0, experts).key));
  float sum = 0;
#pragma unroll 1
  for (int e = threadIdx.x; e < experts; e += blockDim.x) sum += keys[e] == NAN_KEY ? 0.f : expf(logits[e] - largest);
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return {largest, warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0.f)};
}

DEV float score_of(Score score, float logit, SoftmaxTerms terms) {
  if (score == SOFTMAX) return expf(logit - terms.largest) / terms.sum;
  if (score == SIGMOID) return 1 / (1 + expf(-logit));
  return sqrtf(logit > SOFTPLUS_IS_LINEAR_FROM ? logit : log1pf(expf(logit)));
}

// A group's merit is its best expert's, or with a selection bias the sum of its best two.
DEV void exclude_worse_groups(const SelectArgs& args, Key* keys) {
  __shared__ Key of_group[32];
  const int size = args.experts / args.groups, lane = threadIdx.x % 32;
#pragma unroll 1
  for (int group = threadIdx.x / 32; group < args.groups; group += blockDim.x / 32) {
    const int start = group * size;
    const Best first = best_of(keys, start, start + size);
    Key key = first.key;
    if (args.selection_bias) key = key_of(merit_of(key) + merit_of(best_of(keys, start, start + size, first.at).key));
    if (lane == 0) of_group[group] = key;
  }
  __syncthreads();
  const Best own = {.key = lane < args.groups ? of_group[lane] : EXCLUDED, .at = lane};
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < args.groups; ++group) better += Best{of_group[group], group}.beats(own);
  const u32 is_kept = __ballot_sync(ALL_LANES, better < args.kept_groups);
#pragma unroll 1
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x)
    if (!(is_kept >> e / size & 1)) keys[e] = EXCLUDED;
  __syncthreads();
}

// The keys fall into at least top_k sets, by lane. The bar is the worst of those sets' best.
DEV Best bar_for(const Key* keys, int experts, int top_k) {
  Best best = best_of_lane(keys, 0, experts);
#pragma unroll
  for (int distance = 1; distance <= 4; distance *= 2) {
    const u32 lane = threadIdx.x ^ distance;
    const Best other = {__shfl_sync(ALL_LANES, best.key, lane), __shfl_sync(ALL_LANES, best.at, lane)};
    if (2 * distance * top_k <= 32 && other.beats(best)) best = other;
  }
  const Key worst = __reduce_min_sync(ALL_LANES, best.key);
  const int at = __reduce_max_sync(ALL_LANES, best.key == worst ? (u32)best.at : 0u);
  return worst == EXCLUDED ? Best{NAN_KEY, experts} : Best{worst, at};
}

// In each lane, that of its slot. Lanes from top_k on repeat the last.
struct Choice {
  int expert;
  float logit;
  SoftmaxTerms terms;
};

// It overwrites 16 bytes of dynamic shared memory for each expert. A caller that uses more of the result than `expert`
// needs a barrier before it writes there.
DEV Choice choose_experts(const SelectArgs& args, int token) {
  __shared__ int listed, chosen[32];
  Best* candidates = (Best*)dynamic_shared();
  float* logits = (float*)(candidates + args.experts);
  Key* keys = (Key*)(logits + args.experts);
  if (threadIdx.x == 0) listed = 0;

  const bool ranks_by_softmax = args.selection_bias && args.score == SOFTMAX;  // which needs all the logits first
#pragma unroll 1
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x) {
    const float selection_bias = args.selection_bias ? args.selection_bias[e] : 0.f;
    const float logit = logits[e] = logit_of(args, token, e);
    const bool is_biased_now = args.selection_bias && !ranks_by_softmax;
    keys[e] = key_of(is_biased_now ? score_of(args.score, logit, {}) + selection_bias : logit);
  }
  __syncthreads();

  // Where the weights are renormalized and the best logit is among them, a softmax's sum cancels.
  const bool needs_terms = ranks_by_softmax || (args.score == SOFTMAX && !args.renormalize);
  SoftmaxTerms terms = needs_terms ? softmax_terms(logits, keys, args.experts) : SoftmaxTerms{};
  if (ranks_by_softmax) {
#pragma unroll 1
    for (int e = threadIdx.x; e < args.experts; e += blockDim.x)
      keys[e] = key_of(score_of(SOFTMAX, logits[e], terms) + args.selection_bias[e]);
    __syncthreads();
  }
  if (args.kept_groups < args.groups) exclude_worse_groups(args, keys);

  const Best bar = bar_for(keys, args.experts, args.top_k);
#pragma unroll 1
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x)
    if (!bar.beats({keys[e], e})) candidates[atomicAdd(&listed, 1)] = {keys[e], e};  // their order does not show
  __syncthreads();

  const int count = listed, lane = threadIdx.x % 32;
#pragma unroll 1
  for (int i = threadIdx.x / 32; i < count; i += blockDim.x / 32) {
    const Best own = candidates[i];
    int better = 0;
#pragma unroll 1
    for (int first = 0; first < count && better < args.top_k; first += 32)
      better += __popc(__ballot_sync(ALL_LANES, first + lane < count && candidates[first + lane].beats(own)));
    if (lane == 0 && better < args.top_k) chosen[better] = own.at;
  }
  __syncthreads();

  const int expert = chosen[min(lane, args.top_k - 1)];
  if (!needs_terms) terms = {.largest = logits[chosen[0]], .sum = 1};
  return {expert, logits[expert], terms};
}

// By one warp.
DEV void store_choice(const SelectArgs& args, int token, const Choice& choice) {
  const int lane = threadIdx.x % 32;
  const u64 route = (u64)token * args.top_k + lane;
  if (lane < args.top_k) args.ids[route] = choice.expert;
  const float expert_scale = args.expert_scale ? args.expert_scale[choice.expert] : 1.f;
  float weight = lane < args.top_k ? score_of(args.score, choice.logit, choice.terms) : 0.f;
  if (args.renormalize) weight /= warp_sum(weight) + TINY_SUM;
  if (lane < args.top_k) args.weights[route] = weight * args.scale * expert_scale;
}
