// A layer for a few tokens, in two launches with no sort, plan or sum around them. strips/strip.cuh has the words.
//
// gate_up has blocks for each route. Those of a route that starts no bundle end at once.
// A block of down takes every bundle through its strips, so a token's weighted sum never leaves it. It starts while
// gate_up runs, and has its first weights by the time that the intermediate is there.
#pragma once
#include "strips/block_sums.cuh"
#include "strips/bundles.cuh"

template <int STAGES, class Activation, bool GATED>
DEV void few_token_gate_up(const StripArgs& args) {
  __shared__ Bundle of_warp[MAX_STRIP_THREADS / 32];
  Bundle& bundle = of_warp[threadIdx.x / 32];
  const u32 block = args.routes.into(blockIdx.x), route = blockIdx.x - block * args.routes.value;
  Stream<FirstDecoder, false, STAGES> stream(args, &bundle, Share(args, block, args.k_tiles.value));

  wait_for_previous_kernel();
  start_next_kernel();  // only now, so that down need not wait to read the ids and its weights
  const int of_lane = expert_of_lane(args), expert = __shfl_sync(ALL_LANES, of_lane, route);
  const RouteSet same = __ballot_sync(ALL_LANES, of_lane == expert);
  if (expert < 0 || column_of(args, route, same)) return;

  stream.weights.enter(expert);
  stream.request_weights_early(1);
  list_bundle(args, same & ~routes_before(route), bundle);
  stream.run([&](const Bundle&, const Products& products) { keep_products(args, bundle, products); });

  add_up_parts(args, block, bundle.count, [&](u32 column, u32 row, float2 total) {
    const float values[2] = {total.x, total.y};
    char* out = row_address(args.gemm.out, bundle.routes[column], args.gemm.out_stride);
    const float first = activate<Activation, GATED>(values, args.constants);
    if constexpr (GATED) ((u16*)out)[row / 2] = round_pair<Element>(first, 0);
    else ((u32*)out)[row / 2] = round_pair<Element>(first, activate<Activation, false>(values + 1, args.constants));
  });
}

template <int STAGES>
DEV void few_token_down(const StripArgs& args) {
  __shared__ Bundle list[MAX_BUNDLED_ROUTES];
  __shared__ float router_weights[MAX_BUNDLED_ROUTES];
  __shared__ u32 bundles;

  start_next_kernel();
#pragma unroll 1
  for (u32 route = blockDim.x - 1 - threadIdx.x; route < args.routes.value; route += blockDim.x)
    router_weights[route] = args.router_weights[route];
#pragma unroll 1
  for (u32 token = threadIdx.x % 4; token < args.tokens; token += 4) sum_of_own_quad(args, token) = {};
  if (threadIdx.x < 32) {
    const u32 listed = list_all_bundles(args, list);
    if (threadIdx.x == 0) bundles = listed;
  }
  __syncthreads();

  const Share share(args, blockIdx.x, uniform(bundles) * args.k_tiles.value);
  Stream<SecondDecoder, true, STAGES> stream(args, list, share);
  if (stream.weights.at.has_step()) stream.weights.enter(stream.weights.at.bundle->expert);
  stream.request_weights_early(STAGES);
  wait_for_previous_kernel();
  stream.run([&](const Bundle& bundle, const Products& products) {
#pragma unroll 1
    for (u32 column = 0; column < bundle.count; ++column) {  // in turn, since a token may repeat an id
      const u32 route = bundle.routes[column];
      const float2 product = column % 2 ? products.of_route[1] : products.of_route[0];
      if (threadIdx.x % 4 == column / 2) {
        float2& sum = sum_of_own_quad(args, args.top_k.into(route));
        sum = {fmaf(product.x, router_weights[route], sum.x), fmaf(product.y, router_weights[route], sum.y)};
      }
      __syncwarp();
    }
  });

  add_up_parts(args, blockIdx.x, args.tokens, [&](u32 token, u32 row, float2 total) {
    ((u32*)row_address(args.gemm.out, token, args.gemm.out_stride))[row / 2] = round_pair<Element>(total.x, total.y);
  });
}
