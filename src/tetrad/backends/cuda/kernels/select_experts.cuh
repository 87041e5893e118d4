// A router's choice: from one token's logits to its top-k ids and weights. A block has one token.
//
// Experts are ranked by their *merit*: score + selection_bias, or without that bias the logit itself, which ranks as
// the score does but cannot saturate. All warps load and score, a thread for each expert, so that the loads wait
// together. The first warp then chooses: lane i keeps experts i, i + 32, ... and, at the end, the token's slot i.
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

DEV float logit_of(const SelectArgs& args, int expert) {
  const u64 at = (u64)blockIdx.x * args.experts + expert;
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
  const float largest = merit_of(best_of(keys, 0, experts).key);
  float sum = 0;
  #pragma unroll 4
  for (int e = threadIdx.x % 32; e < experts; e += 32) sum += keys[e] == NAN_KEY ? 0.f : expf(logits[e] - largest);
  return {largest, warp_sum(sum)};
}

DEV float score_of(Score score, float logit, SoftmaxTerms terms) {
  if (score == SOFTMAX) return expf(logit - terms.largest) / terms.sum;
  if (score == SIGMOID) return 1 / (1 + expf(-logit));
  return sqrtf(logit > SOFTPLUS_IS_LINEAR_FROM ? logit : log1pf(expf(logit)));
}

// A group's merit is its best expert's, or with a selection bias the sum of its best two. Lane i keeps group i.
DEV void exclude_worse_groups(const SelectArgs& args, Key* keys) {
  const int size = args.experts / args.groups, lane = threadIdx.x;
  Key own = EXCLUDED;
  for (int group = 0; group < args.groups; ++group) {
    const int start = group * size;
    const Best first = best_of(keys, start, start + size);
    Key key = first.key;
    if (args.selection_bias) key = key_of(merit_of(key) + merit_of(best_of(keys, start, start + size, first.at).key));
    if (lane == group) own = key;
  }
  int better = 0;
  for (int group = 0; group < args.groups; ++group) {
    const Key other = __shfl_sync(ALL_LANES, own, group);
    better += other > own || (other == own && group < lane);
  }
  const u32 is_kept = __ballot_sync(ALL_LANES, better < args.kept_groups);
  for (int e = lane; e < args.experts; e += 32)
    if (!(is_kept >> e / size & 1)) keys[e] = EXCLUDED;
}

extern "C" __global__ void __launch_bounds__(MAX_SELECT_THREADS) tetrad_select_experts(const SelectArgs args) {
  float* logits = (float*)dynamic_shared();
  Key* keys = (Key*)(logits + args.experts);
  wait_for_previous_kernel();
  start_next_kernel();

  const bool ranks_by_softmax = args.selection_bias && args.score == SOFTMAX;  // which needs all the logits first
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x) {
    const float selection_bias = args.selection_bias ? args.selection_bias[e] : 0.f;
    const float logit = logits[e] = logit_of(args, e);
    const bool is_biased_now = args.selection_bias && !ranks_by_softmax;
    keys[e] = key_of(is_biased_now ? score_of(args.score, logit, {}) + selection_bias : logit);
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  const int lane = threadIdx.x;
  const SoftmaxTerms terms = args.score == SOFTMAX ? softmax_terms(logits, keys, args.experts) : SoftmaxTerms{};
  if (ranks_by_softmax) {
#pragma unroll 4
    for (int e = lane; e < args.experts; e += 32)
      keys[e] = key_of(score_of(SOFTMAX, logits[e], terms) + args.selection_bias[e]);
    __syncwarp();
  }
  if (args.kept_groups < args.groups) exclude_worse_groups(args, keys);

  int chosen = 0;
  for (int slot = 0; slot < args.top_k; ++slot) {
    const int expert = best_of(keys, 0, args.experts).at;
    if (lane == expert % 32) keys[expert] = EXCLUDED;
    if (lane == slot) chosen = expert;
  }

  float weight = lane < args.top_k ? score_of(args.score, logits[chosen], terms) : 0.f;
  if (args.renormalize) weight /= warp_sum(weight) + TINY_SUM;
  weight *= args.scale;
  if (args.expert_scale) weight *= args.expert_scale[chosen];
  const u64 route = (u64)blockIdx.x * args.top_k + lane;
  if (lane < args.top_k) args.ids[route] = chosen, args.weights[route] = weight;
}
