// A layer for a few tokens, in two launches with no sort, plan or sum around them. strips/strip.cuh has the words.
//
// gate_up has blocks for each route. Those of a route that starts no bundle end at once.
// A block of down takes every bundle through its strips, so a token's weighted sum never leaves it. It starts while
// gate_up runs, and has its first weights by the time that the intermediate is there.
//
// With converted rows, quantize.cuh runs before each of the two.
#pragma once
#include "strips/block_sums.cuh"
#include "strips/bundles.cuh"

// read_routing(batch_start) gives what expert_of_lane does, and lets the next kernel start.
template <class Activation, bool GATED, class ReadRouting>
DEV void run_gate_up(const StripArgs& args, ReadRouting read_routing) {
  const u32 block = args.routes.into(blockIdx.x), route = blockIdx.x - block * args.routes.value;
  const Share share(args, block, args.parts, false);
  Stream<FirstDecoder> stream(args, share);

  // A layer's first kernel lets the next one start only after its wait, so the others may read ids and weights at once.
  if constexpr (!Input::CONVERTED) wait_for_previous_kernel();
  const int of_lane = read_routing(route & ~31u), expert = __shfl_sync(ALL_LANES, of_lane, route);
  const RouteSet same = __ballot_sync(ALL_LANES, of_lane == expert);
  const bool has_work = expert >= 0 && starts_bundle(args, route, same);
  if (has_work) stream.open(args.gemm.expert(expert));
  if constexpr (Input::CONVERTED) wait_for_previous_kernel();
  if (!has_work) return;

  const Bundle bundle = bundle_from(args, expert, route, same);
  keep_products(args, share, stream.run([&](u32 column) {
    const u32 own = bundle.route(column);
    return own == NO_ROUTE ? own : args.routes_per_row.into(own);
  }));

  add_up(args, block, args.width, args.parts.value, [&](u32 column, u32 row, float2 total) {
    if (bundle.route(column) == NO_ROUTE) return;
    const float values[2] = {total.x, total.y};
    char* out = row_address(args.gemm.out, bundle.route(column), args.gemm.out_stride);
    const float first = activate<Activation, GATED>(values, args.constants);
    if constexpr (GATED) ((u16*)out)[row / 2] = round_pair<Element>(first, 0);
    else ((u32*)out)[row / 2] = round_pair<Element>(first, activate<Activation, false>(values + 1, args.constants));
  });
}

template <class Activation, bool GATED>
DEV void few_token_gate_up(const StripArgs& args) {
  run_gate_up<Activation, GATED>(args, [&](u32 batch_start) {
    start_next_kernel();
    return expert_of_lane(args, batch_start);
  });
}

DEV void few_token_down(const StripArgs& args) {
  __shared__ Bundle list[MAX_BUNDLED_ROUTES];
  __shared__ float router_weights[MAX_BUNDLED_ROUTES];
  __shared__ u32 listed;

  start_next_kernel();
  if (uniform(threadIdx.x / 32) == 0) {
    const u32 count = list_bundles(args, list);
    if (threadIdx.x == 0) listed = count;
  }
#pragma unroll 1
  for (u32 route = blockDim.x - 1 - threadIdx.x; route < args.routes.value; route += blockDim.x)
    router_weights[route] = args.router_weights[route];
  const u32 all_sums = args.routes.value * args.most_parts * STRIP_QUADS << args.strip_shift;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < all_sums; i += blockDim.x) block_sums(args)[i] = {};  // a skipped route's stay so
  __syncthreads();

  const u32 bundles = uniform(listed);
  u32 teams = args.teams;
  Divisor parts = args.parts;
#pragma unroll 1
  while (2 * bundles <= teams && teams % 2 == 0 && parts.value < args.most_parts) teams /= 2, parts = parts.doubled();
  const Share share(args, blockIdx.x, parts, true);
  Stream<SecondDecoder> stream(args, share);
  const OwnSums own(args, share);
#pragma unroll 1
  for (u32 index = share.team; index < bundles; index += teams) {
    const Bundle bundle = list[index];
    stream.open(bundle.expert);
    if (index == share.team) wait_for_previous_kernel();
    const Products products = stream.run([&](u32 column) { return bundle.route(column); });
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 route = bundle.route(own_column(i));
      const float2 product = products.of_column[i];
      const float weight = router_weights[route % MAX_BUNDLED_ROUTES];
      if (route != NO_ROUTE) own.keep(args, route, {product.x * weight, product.y * weight});
    }
  }

  wait_for_previous_kernel();  // even with no bundle: `out` may be x
  add_up(args, blockIdx.x, args.tokens, args.routing.top_k * parts.value, [&](u32 token, u32 row, float2 total) {
    ((u32*)row_address(args.gemm.out, token, args.gemm.out_stride))[row / 2] = round_pair<Element>(total.x, total.y);
  });
}
