// The end of a layer: out[token] = sum over slots, in order, of weight * results[token * top_k + slot], in FP32.
// A skipped route's row and weight are never used, so they may hold anything. One thread per 8 features of a token.
#pragma once
#include "common/warp.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/threads.cuh"
#include "routing/top_k.cuh"

constexpr int COMBINE_THREADS = 128;

struct CombineArgs {
  TopKIds routing;  // at most 32 slots: one per lane
  const float* weights;
  const uint4* results;  // a row for each route
  uint4* out;
  int vectors, out_stride;  // a row's length and out's row stride, in units of 8 features
};

template <class Element>
DEV void combine(const CombineArgs& args) {
  const int blocks = ceil_div(args.vectors, COMBINE_THREADS), top_k = args.routing.top_k, lane = threadIdx.x % 32;
  const int token = blockIdx.x / blocks, vector = blockIdx.x % blocks * COMBINE_THREADS + threadIdx.x;
  // The routing was final before sort_routes let the GEMM start, so it can be read while the GEMM drains.
  const float given = lane < top_k ? args.weights[token * top_k + lane] : 0.f;
  const bool used = lane < top_k && args.routing.expert(token * top_k + lane) >= 0;
  const uint4* results = args.results + (u64)token * top_k * args.vectors + min(vector, args.vectors - 1);
  u32 live = __ballot_sync(ALL_LANES, used);
  wait_for_previous_kernel();

  constexpr int IN_FLIGHT = 8;
  float sum[8] = {};
  for (int base = 0; live; base += IN_FLIGHT, live >>= IN_FLIGHT) {
    uint4 rows[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      rows[i] = live >> i & 1 ? __ldcs(results + (base + i) * args.vectors) : uint4{};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float weight = __shfl_sync(ALL_LANES, used ? given : 0.f, base + i);
#pragma unroll
      for (int f = 0; f < 8; ++f) sum[f] = fmaf(widen<Element>(word(rows[i], f / 2), f % 2), weight, sum[f]);
    }
  }
  auto pair = [&](int i) { return round_pair<Element>(sum[2 * i], sum[2 * i + 1]); };
  if (vector < args.vectors) args.out[(u64)token * args.out_stride + vector] = {pair(0), pair(1), pair(2), pair(3)};
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 8) tetrad_combine_bf16(const CombineArgs args) {
  combine<Bf16>(args);
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 8) tetrad_combine_f16(const CombineArgs args) {
  combine<F16>(args);
}
